"""Applications as their users meet them."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import equiv
from equiv.cli import main

APPS = Path(__file__).with_name("apps.py")
TRACED = "{use: onnxruntime, exporter: torchscript"
TAGGER = """
model: apps.py:Tagger
run: apps.py:tag
samples: apps.py:twenty
parts: [front, head]
replay: 1
"""


@pytest.fixture
def project(project):
    shutil.copy(APPS, project.path)
    return project


def verdicts(results, backend):
    return {name.partition("[")[2][:-1]: r["verdict"] for name, r in results.items() if r["backend"] == backend}


def test_a_beam_search_over_a_cache_object_passes_and_is_held_to_its_goldens(project):
    project.write(
        "a.case.yaml",
        f"""
        model: apps.py:Translator
        run: apps.py:translate
        samples: apps.py:sentences
        parts: [encoder, summarise, decoder]
        replay: 1
        backends:
          onnxruntime: {TRACED}}}
        """,
    )
    results = project.run("--equiv-update")
    assert {result["verdict"] for result in results.values()} == {"pass"}
    assert results["onnxruntime[result]"]["application"]["differing"] == 0
    roles = {tensor["name"]: tensor["role"] for tensor in results["onnxruntime[decoder]"]["tensors"]}
    assert roles.items() >= {"logits": "output", "cache.keys": "state", "cache.length": "state"}.items()
    assert project.report["unused_goldens"] == []

    goldens = {path: path.read_bytes() for path in project.path.glob("golden/a/*")}
    project.edit("apps.py", "tokens[0, 1:]", "tokens[1, 1:]")
    results = project.run("-k", "result")
    assert (results["torch[result]"]["verdict"], results["onnxruntime[result]"]["verdict"]) == ("mismatch", "mismatch")
    project.edit("apps.py", 'return " ".join(WORDS[token] for token in tokens[1, 1:])', "return object()")
    assert set(project.verdicts("--equiv-update", "--equiv-backend=torch").values()) == {"error"}
    assert goldens == {path: path.read_bytes() for path in project.path.glob("golden/a/*")}


def test_a_part_is_converted_again_only_when_it_changes(project):
    def converted():
        results = project.run("--equiv-update", "--equiv-backend=onnxruntime")
        assert set(verdicts(results, "onnxruntime").values()) == {"pass"}
        return {name for name, result in results.items() if result["cache_miss"]}

    project.write("a.case.yaml", TAGGER + f"backends: {{onnxruntime: {TRACED}}}}}")
    assert converted() == {"onnxruntime[front]", "onnxruntime[head]"}
    assert converted() == set()
    project.edit(
        "apps.py",
        "self.head = nn.Linear(WIDTH, len(WORDS))\n\n\ndef tag",
        "self.head = nn.Linear(WIDTH, len(WORDS), False)\n\n\ndef tag",
    )
    assert "onnxruntime[head]" in converted()


def test_a_quantised_part_is_pointed_to_the_budget_of_the_result(project):
    project.write("a.case.yaml", TAGGER + f"backends: {{int8: {TRACED}, precision: int8}}}}")
    assert "the application's `result`" in project.run("--equiv-update", "-k", "front")["int8[front]"]["message"]


def test_each_fault_is_pinned_on_its_part(project):
    torch.manual_seed(1)
    stale = torch.nn.Linear(8, 17)
    torch.onnx.export(stale, (torch.zeros(6, 8),), project.path / "stale.onnx", dynamo=False)
    project.write(
        "a.case.yaml",
        TAGGER
        + f"""backends:
  stale: {TRACED}, parts: {{head: {{artifact: stale.onnx, names: position}}}}}}
  rare: {{use: torch, parts: {{front: {{model: {{factory: "apps.py:ClippingFront", weights: reference}}}}}}}}
  int8: {TRACED}, precision: int8, result: {{edits: 0.5}}, parts: {{front: {{use: torch}}}}}}
""",
    )
    results = project.run("--equiv-update")
    assert verdicts(results, "stale") == {"front": "pass", "head": "mismatch", "result": "mismatch"}
    assert results["stale[result]"]["application"]["blamed"] == ["head"]

    assert verdicts(results, "rare") == {"front": "mismatch", "head": "pass", "result": "mismatch"}
    rare = results["rare[result]"]["application"]
    assert (rare["differing"], rare["blamed"], rare["worst"][0]["name"]) == (1, ["front"], "clip 13")
    assert {edit["kind"] for edit in rare["worst"][0]["diff"]} >= {"removed", "added"}

    assert set(verdicts(results, "int8").values()) == {"pass"}
    assert results["int8[front]"]["runtime"] == "PyTorch"
    assert 10 < results["int8[head]"]["tensors"][0]["snr"] < 70


def test_a_tie_forks_unless_equality_is_demanded(project):
    variant = '{use: torch, model: {factory: "apps.py:RoundsOtherwise", weights: reference}'
    project.write(
        "a.case.yaml",
        f"""
        model: apps.py:Chooser
        run: apps.py:choose
        samples: apps.py:first_two
        parts: [score]
        backends:
          tipped: {variant}}}
          strict: {variant}, result: {{edits: 0}}}}
        """,
    )
    results = project.run("--equiv-update")
    assert verdicts(results, "tipped") == {"score": "pass", "result": "pass"}
    assert results["tipped[result]"]["warning_codes"] == ["forked"]
    assert verdicts(results, "strict") == {"score": "pass", "result": "mismatch"}


def test_what_a_part_passes_on_behind_its_results_is_no_fork(project):
    project.write(
        "a.case.yaml",
        f"{{model: apps.py:Leaky, run: apps.py:read_choice, samples: apps.py:first_two, parts: forward, "
        f"backends: {{onnxruntime: {TRACED}}}}}}}",
    )
    assert verdicts(project.run("--equiv-update"), "onnxruntime") == {"forward": "pass", "result": "mismatch"}


def test_an_application_that_never_stops_fails_its_sample(project):
    project.write(
        "a.case.yaml",
        """
        model: apps.py:Countdown
        run: apps.py:count_down
        samples: apps.py:first_two
        parts: [forward]
        result: {edits: 1}
        backends:
          stuck: {use: torch, model: {factory: "apps.py:Countdown", args: {step: 0}}}
        """,
    )
    result = project.run("--equiv-update", "-k", "stuck and result")["stuck[result]"]
    assert (result["verdict"], result["application"]["differing"]) == ("mismatch", 2)
    assert result["application"]["worst"][0]["actual"] == ""


def test_one_file_serves_a_first_call_without_state_in_the_order_of_its_results(project):
    apps = {}
    exec(APPS.read_text(encoding="utf-8"), apps)
    torch.manual_seed(0)
    torch.onnx.export(apps["StateFirst"](), (torch.zeros(4), torch.zeros(4)), project.path / "step.onnx", dynamo=False)
    project.write(
        "a.case.yaml",
        """
        model: apps.py:StateFirst
        run: apps.py:unroll
        samples: apps.py:first_two
        parts: [forward]
        replay: 1
        backends:
          onnxruntime: {artifact: step.onnx, names: position}
        """,
    )
    assert verdicts(project.run("--equiv-update"), "onnxruntime") == {"forward": "pass", "result": "pass"}


def test_floats_and_state_that_is_written_to_from_python(project):
    application = equiv.Application(
        model="apps.py:Counter",
        run="apps.py:count",
        samples="apps.py:first_two",
        parts={"step": "forward"},
        replay=1,
        backends={"ncnn": {}, "tight": {"use": "torch", "precision": "bfloat16", "result": {"snr": 80}}},
    )
    result = equiv.check(application, "ncnn", diagnose=False)
    assert (result.verdict, result.schedule) == ("pass", "result")
    assert result.application.snr > 100
    assert equiv.check(application, "tight", "result", diagnose=False).verdict == "mismatch"


@pytest.mark.parametrize(
    ("old", "new", "line", "word"),
    [
        ("[front, head]", "[front, haed]", 4, "'head'"),
        ("apps.py:tag", "apps.py:twenty", 2, "(model, sample)"),
        ("apps.py:tag", "apps.py:only_the_front", 4, "'head'"),
        ("apps.py:tag", "apps.py:raise_if_loud", None, "clip 13"),
    ],
)
def test_a_mistake_is_an_error_that_says_where(project, old, new, line, word):
    project.write("a.case.yaml", TAGGER.replace(old, new))
    result = project.run("--equiv-update", "-k", "torch and result")["torch[result]"]
    assert result["verdict"] == "error"
    assert word in result["message"]
    assert line is None or result["message"].startswith(f"a.case.yaml:{line}:")


@pytest.mark.slow
def test_export_writes_each_part_and_its_files_pass_on_a_device_under_xdist(project):
    project.write("a.case.yaml", f"{TAGGER}backends:\n  onnxruntime: {TRACED}}}\n")
    project.run("--equiv-update", "--equiv-backend=torch")
    assert main(["export", "a.case.yaml", "onnxruntime", "-o", "dist"]) == 0
    files = {part: next(project.path.glob(f"dist/{part}/*.onnx")).as_posix() for part in ("front", "head")}
    parts = ", ".join(f"{part}: {{artifact: '{file}'}}" for part, file in files.items())
    project.write("a.case.yaml", f"{TAGGER}backends:\n  onnxruntime: {{device: board, parts: {{{parts}}}}}\n")
    results = project.run("-n", "2", f"--equiv-device=board={sys.executable}")
    assert set(verdicts(results, "onnxruntime").values()) == {"pass"}
    assert results["onnxruntime[result]"]["device"] == "board"


@pytest.mark.slow
def test_init_suggests_parts_and_writes_a_loop_for_a_cache_object(project):
    assert main(["init", "apps.py:Translator", "--run", "apps.py:translate", "--samples", "apps.py:sentences"]) == 0
    assert list(equiv.load_case("cases/translator.case.yaml").parts) == ["encoder", "decoder"]
    assert main(["init", "apps.py:Cached", "--input", "x=1,time,4"]) == 0
    assert list(equiv.load_case("cases/cached.case.yaml").parts) == ["forward"]
