"""Conversions that really go wrong with the versions in constraints.txt. Each case file's first line says how."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CORPUS = Path(__file__).parents[1] / "corpus"
STAGES = {"empty_prefix": "convert", "projected_lstm": "run", "reflect_same_conv": "convert"}


@pytest.mark.parametrize(("folder", "verdict", "items"), [("wrong", "mismatch", 11), ("correct", "pass", 6)])
def test_verdicts(project, folder, verdict, items):
    shutil.copytree(CORPUS, project.path, dirs_exist_ok=True)
    project.run(folder, "--equiv-update")
    found = [(result["backend"] == "torch", result["verdict"]) for result in project.report["results"]]
    assert [verdict for is_torch, verdict in found if not is_torch] == [verdict] * items
    assert {verdict for is_torch, verdict in found if is_torch} == {"pass"}


@pytest.mark.parametrize(("name", "stage"), STAGES.items())
def test_a_broken_toolchain_is_an_error_at_its_stage(project, name, stage):
    shutil.copytree(CORPUS, project.path, dirs_exist_ok=True)
    timeout = ["--equiv-timeout=10"] if name == "empty_prefix" else []
    project.run(f"broken/{name}.case.yaml", "--equiv-update", *timeout)
    assert [(r["verdict"], r["stage"]) for r in project.report["results"]] == [("pass", None), ("error", stage)]
