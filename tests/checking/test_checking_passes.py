"""A pass says that the error is small and that nothing was left out, and a close agreement needs no narrow floor."""

import pytest

MODELS = """
    import torch
    from torch import nn

    class Waves(nn.Module):
        def forward(self, positions):
            return (positions.float()[..., None] * torch.tensor([1.0, 0.7071, 0.01, 0.003])).sin()

    class Phases(nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.linear, self.gain = nn.Linear(4, 20), gain

        def forward(self, x):
            return torch.cat([self.linear(x), ((x + 10) * 1e7).sin() * self.gain], -1)

    class Normalised(nn.Module):
        def forward(self, x):
            centred = (x * x + 1e-6).log()
            centred = centred - centred.mean(1, keepdim=True)
            return centred / ((centred * centred).mean(1, keepdim=True) + 1e-4).sqrt()

    class Steps(nn.Module):
        def forward(self, x):
            return (x * 3).floor() % 2

    class Rows(nn.Module):
        def __init__(self, shift=0):
            super().__init__()
            self.table, self.shift = nn.Embedding(9, 2048), shift

        def forward(self, x):
            return self.table((x * 1e-2 + 1).argmax(-1) + self.shift)

    class Crashing(nn.Module):
        def forward(self, x, cache=None):
            if cache is not None:
                __import__("os")._exit(1)
            return x * 2, x + 1

    class Trimmed(nn.Module):
        def forward(self, x, n):
            return x * 2, x[:, 4:], x.argmax(-1)
"""
ONNX = "use: onnxruntime, exporter: torchscript"


@pytest.fixture
def run(project):
    project.write("m.py", MODELS)

    def run(text):
        project.write("a.case.yaml", text)
        results = project.run("--equiv-update")
        return {name: (result["verdict"], *result["warning_codes"][:1]) for name, result in results.items()}

    return run


def test_a_ruinous_loss_is_an_error_unless_a_tolerance_allows_it_or_the_case_accepts_it(run, project):
    half = f"{ONNX}, precision: float16"
    results = run(f"""
        model: m.py:Waves
        inputs: {{positions: {{shape: [1, time], dtype: int64, from: positions}}}}
        outputs: [y]
        schedules: {{short: {{chunk: 8, steps: 2}}, long: {{chunk: 128, steps: 20}}}}
        backends:
          half: {{{half}}}
          known: {{{half}, accept: [Ruinous_Loss, unjudged]}}
          stated: {{{half}, tolerance: {{y: {{snr: 1}}}}}}
    """)
    assert [results[f"{name}[long]"][0] for name in ("half", "known", "stated")] == ["error", "pass", "pass"]
    assert results["half[long]"][1] == results["known[long]"][1]
    assert results["half[short]"][0] == "pass"
    (failed,) = (result for result in project.report["results"] if result["verdict"] == "error")
    assert failed["tensors"][0]["resolution"] > 0.1
    assert failed["message"].index("the argmax of 'y' first flips") < failed["message"].index("`tolerance:")
    assert f"`accept: [{failed['warning_codes'][0]}]`" in failed["message"]


def test_a_part_that_rounding_decides_may_not_be_stuck_or_wrong(run):
    results = run(f"""
        model: m.py:Phases
        inputs: {{x: {{shape: [1, time, 4]}}}}
        backends:
          stuck: {{{ONNX}, model: {{factory: m.py:Phases, args: [0]}}, accept: [ruinous_loss, unjudged]}}
          halved: {{{ONNX}, model: {{factory: m.py:Phases, args: [0.5]}}}}
    """)
    assert (results["stuck[default]"], results["halved[default]"]) == (("mismatch",), ("error", "ruinous_loss"))


def test_an_error_on_silence_is_small_beside_the_size_on_another_schedule(run):
    text = """
        model: m.py:Normalised
        inputs: {x: {shape: [1, time, 8]}}
        backends: [ncnn, coreml-mil]
        schedules:
          silence: {chunk: 23, steps: 2, inputs: {x: {constant: 0}}}
    """
    assert {verdict for verdict, *_ in run(text + "      noise: {chunk: 23, steps: 2}").values()} == {"pass"}


def test_elements_that_flip_at_an_edge_are_no_loss(run, project):
    results = run("""
        model: m.py:Steps
        inputs: {x: {shape: [1, time, 4]}}
        schedules: {long: {chunk: 8, steps: 100}}
        backends: {half: {use: coreml-mil, precision: float16}}
    """)
    assert results["half[long]"][0] == "pass"
    assert project.report["results"][-1]["tensors"][0]["snr"] < 20


def test_a_tie_that_picks_another_row_is_no_loss_but_a_wrong_row_is(run, project):
    results = run("""
        model: m.py:Rows
        inputs: {x: {shape: [1, 8]}}
        schedules: {long: {steps: 40}}
        backends:
          half: {use: coreml-mil, precision: float16}
          wrong: {use: coreml-mil, precision: float16, model: {factory: m.py:Rows, args: [1]}}
    """)
    assert (results["half[long]"][0], results["wrong[long]"][0]) == ("pass", "mismatch")
    assert project.report["results"][-2]["tensors"][0]["snr"] < 0


def test_a_look_for_state_that_fails_is_no_pass(run):
    results = run("{model: 'm.py:Crashing', inputs: {x: {shape: [1, 4]}}, backends: [torch]}")
    assert results == {"torch[default]": ("error", "uncarried_state")}


TRIMMED = """
    model: m.py:Trimmed
    inputs: {x: {shape: [1, time, 2]}, n: {constant: 3}}
    outputs: [y, rest, best]
    backends: [torch]
    schedules: {short: {chunk: 4, steps: 2}%s}
"""


def test_an_output_must_be_compared_on_some_schedule(run):
    assert run(TRIMMED % "") == {"torch[short]": ("error", "not_compared")}
    assert run(TRIMMED % ", long: {chunk: 6, steps: 2}")["torch[short]"] == ("pass", "empty_output")


@pytest.mark.parametrize(
    ("keys", "constant", "message"),
    [
        ("valid: {y: {length: n}}", "3", ""),
        ("valid: {y: {length: n}}", "1.0", "is a float that is never above 1"),
        ("tolerance: {best: {atol: 1}}", "3", "tolerance.best.atol: 'atol' has no effect on 'best'"),
        ("tolerance: {'*': {atol: 1e-4}, best: {outliers: 0.1}}", "3", ""),
        ("tolerance: {'y*': {atol: 1e-4}, y: {snr: 40}}", "3", "this holds no tensor"),
        ("accept: [differs]", "3", "nothing accepts a mismatch"),
    ],
)
def test_a_key_that_cannot_do_what_it_says_is_a_mistake(run, project, keys, constant, message):
    run((TRIMMED % "").replace("chunk: 4", "chunk: 6").replace("constant: 3", f"constant: {constant}") + f"    {keys}")
    (result,) = project.report["results"]
    assert result["verdict"] == ("error" if message else "pass")
    assert message in result["message"]
