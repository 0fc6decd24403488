"""An update leaves a golden only if a fresh one would judge alike, and says why it does not."""

import shutil
from pathlib import Path

import pytest

MODEL = """
    import torch

    GAIN, OFFSET = 1.0, 0.0

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(8, 8)

        def forward(self, x):
            return (super().forward(x) * GAIN + OFFSET) - OFFSET

    class Off(Net):
        def forward(self, x):
            return torch.nn.Linear.forward(self, x) * 1.0003

    class Tokens(torch.nn.Embedding):
        def __init__(self):
            super().__init__(12, 12)
"""
CASE = "{model: net.py:Net, inputs: {x: {shape: [2, 8]}}, outputs: y, schedules: {s: {steps: 3}}, backends: []}"
DECODER = """
    model: net.py:Tokens
    inputs:
      token: {shape: [1, time], dtype: int64, values: [5, 2]}
    outputs: [y]
    schedules:
      s: {first: 2, chunk: 1, steps: 12}
    host: decoding:choose
    backends: []
"""
HOST = """
    from picking import pick

    def choose(step, inputs, outputs, state):
        return {"token": pick(outputs["y"][:, -1])}
"""


@pytest.fixture
def golden(project):
    project.write("net.py", MODEL)
    project.write("a.case.yaml", CASE)
    return project.path / "golden/a/s.safetensors"


def update(project):
    return project.run("--equiv-update")["torch[s]"]["golden_update"]


def test_a_loose_tolerance_does_not_keep_a_golden_that_moved(project, golden):
    project.edit("a.case.yaml", "outputs:", "tolerance: {y: {snr: 20}}, outputs:")
    update(project)
    project.edit("net.py", "= 1.0,", "= 1.001,")
    assert "rewritten, as the model's results changed: y by" in update(project)


def test_a_move_within_rounding_rewrites_only_if_a_stated_tolerance_would_see_it(project, golden):
    project.edit("net.py", "= 1.0,", "= 1.1,")
    update(project)
    project.edit("net.py", "= 1.1,", "= 1.1000001,")
    assert update(project) == ""
    project.edit("a.case.yaml", "[]", "{exact: {use: torch, model: net.py:Net, tolerance: {y: {atol: 0}}}}")
    assert project.verdicts()["exact[s]"] == "mismatch"
    assert project.verdicts("--equiv-update") == {"torch[s]": "pass", "exact[s]": "pass"}


@pytest.mark.parametrize(
    "formula",
    [
        "(y + OFFSET) - OFFSET",
        "(y + torch.tensor(OFFSET)) - torch.tensor(OFFSET)",
        "(y + self.offset) - self.offset",
    ],
)
def test_floors_that_are_wider_than_fresh_ones_do_not_stay(project, golden, formula):
    project.edit(
        "net.py", "return (super().forward(x) * GAIN + OFFSET) - OFFSET", f"y = super().forward(x); return {formula}"
    )
    project.edit("net.py", "__init__(8, 8)", "__init__(8, 8); self.register_buffer('offset', torch.tensor(OFFSET))")
    project.edit("net.py", "1.0, 0.0", "1.0, 2000.5")
    project.edit("a.case.yaml", "[]", "{off: {use: torch, model: net.py:Off}}")
    update(project)
    project.edit("net.py", "2000.5", "0.0")
    results = project.run("--equiv-update")
    assert "other tolerances for y" in results["torch[s]"]["golden_update"]
    assert results["off[s]"]["verdict"] == "mismatch"


def test_another_cpus_last_bits_rewrite_nothing(project, golden, monkeypatch):
    update(project)
    before = golden.read_bytes()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    project.pytester.runpytest_subprocess("--equiv-update").assert_outcomes(passed=1)
    assert golden.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["silero_vad", "sortformer"])
def test_another_cpus_matrix_kernels_rewrite_nothing(project, monkeypatch, name):
    """The floors of these two would come out several times as wide, or as narrow."""
    shutil.copytree(Path(__file__).parents[2] / "cases", project.path / "cases")
    arguments = (f"cases/{name}.case.yaml", "--equiv-update", "--equiv-backend=torch")
    project.run(*arguments)
    before = {path: path.read_bytes() for path in project.path.glob("golden/**/*.safetensors")}
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "SSE4_2")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    project.pytester.runpytest_subprocess(*arguments).assert_outcomes(passed=len(before))
    assert [path.name for path, content in before.items() if path.read_bytes() != content] == []


@pytest.mark.parametrize(("old", "new"), [("steps: 3", "steps: 4"), ("outputs: y", "outputs: z")])
@pytest.mark.parametrize("gain", ["1.0", "1.01"])
def test_it_says_whether_the_model_moved_together_with_the_case(project, golden, old, new, gain):
    update(project)
    project.edit("a.case.yaml", old, new)
    project.edit("net.py", "= 1.0,", f"= {gain},")
    said = update(project)
    assert "is outdated: the case's" in said
    assert ("the model's results changed too: y by" in said) == (gain != "1.0")


def test_a_git_lfs_pointer_is_never_overwritten(project, golden):
    pointer = project.write(golden, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n").read_bytes()
    result = project.run("--equiv-update")["torch[s]"]
    assert (result["verdict"], result["stage"], golden.read_bytes()) == ("error", "golden", pointer)
    assert "git lfs pull" in result["message"]
    assert "--equiv-update" not in result["message"]


@pytest.fixture
def decoder(project, golden):
    def write(pick):
        project.write("picking.py", f"import numpy\ndef pick(scores):\n    return {pick}\n")

    project.write("a.case.yaml", DECODER)
    project.write("decoding.py", HOST)
    return write


def test_a_host_is_outdated_by_its_decisions_wherever_its_code_lives(project, decoder):
    decoder("scores.argmax(-1, keepdim=True)")
    update(project)
    decoder("scores.topk(1).indices")
    assert project.verdicts() == {"torch[s]": "pass"}
    decoder("scores.argmin(-1, keepdim=True)")
    assert "the case's host changed: it gives another 'token' for step 1" in project.run()["torch[s]"]["message"]
    assert "host changed" in update(project)
    assert project.verdicts() == {"torch[s]": "pass"}


def test_a_host_that_samples_is_not_outdated(project, decoder):
    decoder("scores.softmax(-1).multinomial(1)")
    update(project)
    result = project.run()["torch[s]"]
    assert (result["verdict"], result["warnings"]) == ("pass", [])


def test_a_host_that_never_repeats_itself_gets_a_warning(project, decoder):
    decoder("numpy.random.default_rng().integers(0, 12, (1, 1))")
    update(project)
    result = project.run()["torch[s]"]
    assert result["verdict"] == "pass"
    assert "an edit to it cannot be noticed" in result["warnings"][0]
