"""The line that is named, and the script for a bug report."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CORPUS = Path(__file__).parents[1] / "corpus"
TIME = {"x": [1, "time", 4]}
RING = """
    import torch
    from torch.nn import functional as F


    def wrap_around(x):
        return F.pad(x, (2, 1), mode="circular")


    class Ring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(3, 3, 4)

        def forward(self, x):
            padded = wrap_around(x.tanh())
            return self.conv(padded).relu()
"""
RING_CASE = "model: ring.py:Ring\ninputs: {x: {shape: [1, 3, 200]}}\nbackends: [ncnn]"


@pytest.fixture(autouse=True)
def _no_other_exporter(monkeypatch):
    """Trying it takes seconds, and plays no part in the place."""
    monkeypatch.setattr("equiv.diagnose.mismatch.alternatives", lambda entry: [])


def notes(result):
    return "\n".join(result.diagnosis.notes)


def run_without_equiv(script, folder):
    code = "import runpy, sys; sys.modules['equiv'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, script], cwd=folder, capture_output=True, text=True)


def test_a_call_in_a_helper_is_shown_with_a_script_that_fails_while_the_fault_lasts(project, tmp_path):
    project.write("ring.py", RING)
    project.write("ring.case.yaml", RING_CASE)
    found = project.run("--equiv-update", diagnose=True)["ncnn[default]"]["diagnosis"]
    assert (found["source"], found["operator"]) == ("ring.py:6", "torch.nn.functional.pad")
    project.outcome.stdout.fnmatch_lines(["line: *ring.py:6", '*return F.pad(x, (2, 1), mode="circular")'])

    script = project.path / found["script"]
    assert "Conv1d" not in script.read_text()
    assert "(1, 3, 200)" not in script.read_text()
    faulty = run_without_equiv(script, tmp_path)
    assert faulty.returncode == 1, faulty.stderr
    assert "elements differ" in faulty.stdout

    project.edit(found["script"], "circular", "replicate")
    assert run_without_equiv(script, tmp_path).returncode == 0


def test_a_green_run_is_not_diagnosed(project, monkeypatch):
    monkeypatch.setattr("equiv.diagnose.run.DiagnosisRun.__init__", lambda *_: pytest.fail("it was"))
    project.write("ring.py", RING.replace("circular", "replicate"))
    project.write("ring.case.yaml", RING_CASE)
    results = project.run("--equiv-update", diagnose=True)
    assert {(result["verdict"], result["diagnosis"]) for result in results.values()} == {("pass", None)}


def test_a_wrong_folding_is_the_two_layers_that_are_folded(project):
    shutil.copytree(CORPUS, project.path, dirs_exist_ok=True)
    found = project.run("wrong/deconv_norm.case.yaml", "--equiv-update", diagnose=True)["coreml-mil[default]"]
    assert found["diagnosis"]["operator"] == "torch.nn.ConvTranspose2d, torch.nn.BatchNorm2d"
    assert found["diagnosis"]["script"]


def test_a_layer_that_only_magnifies_an_error_is_not_blamed(failure, model):
    found = failure("Magnifier", options={"model": model("Magnifier", approximate="tanh")}).diagnosis
    assert (found.module, found.operator, found.confirmed) == ("", "torch.nn.functional.gelu", True)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_branch_that_the_export_froze_is_named(failure, exporter):
    keys = {"options": {"exporter": exporter}, "inputs": TIME, "schedules": {"ragged": {"chunks": [8, 6, 2]}}}
    found = failure("ShortChunks", **keys).diagnosis
    assert (found.cause, found.code, found.confirmed) == ("frozen", "if x.shape[1] < 4:", True)


def test_state_in_an_attribute_is_named(failure):
    result = failure("Echo")
    assert (result.diagnosis.cause, result.diagnosis.code) == ("hidden_state", "self.last = y")
    assert "the attribute `last`, which changes between calls. That is lost in conversion" in notes(result)


def test_a_whole_failure_names_the_layer_that_starts_afresh(failure):
    result = failure("Forgetful", "torch", inputs=TIME, whole=True, schedules={"live": {"chunk": 5, "steps": 4}})
    assert (result.diagnosis.cause, result.diagnosis.module) == ("chunking", "gru")
    assert "`gru` starts afresh in each chunk" in notes(result)


def test_an_error_that_grows_is_given_at_both_ends(failure, model):
    keys = {"tolerance": {"level": {"atol": 1e-3}}, "schedules": {"long": {"steps": 8}}}
    result = failure("Integrator", options={"model": model("Integrator", leak=3e-4)}, state={"level": [1, 4]}, **keys)
    assert "grows from 0.0003 at step 0 to 0.0024 at step 7" in notes(result)


def test_a_converters_exception_shows_the_users_line_and_no_library_frames(failure):
    result = failure("Lookup", options={"exporter": "dynamo"}, schedules={"one": {"steps": 1}})
    assert result.diagnosis.code == "return self.gain(x) + 1 if x.sum() > 0 else x"
    assert "diagnosed_models.py" in result.message
    assert "site-packages" not in result.message
    assert len(result.message.splitlines()) < 20
