"""`project/golden` and `results.json` are in format 1, as commit b686fe1 wrote them. Never write them again."""

import json
import shutil
from pathlib import Path

from equiv.cli import main
from equiv.report import store

HERE = Path(__file__).parent


def is_part_of(old, new):
    if isinstance(old, dict):
        return all(key in new and is_part_of(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_part_of, old, new))
    return old == new


def test_a_golden_of_format_1_judges_as_it_did(project):
    shutil.copytree(HERE / "project", project.path, dirs_exist_ok=True)
    then = {f"{r.backend}[{r.schedule}]": r for r in store.read(HERE / "results.json").results}
    now = project.run()
    assert {item: result["verdict"] for item, result in now.items()} == {item: r.verdict for item, r in then.items()}
    limit = now["louder[short]"]["tensors"][0]["worst"][0]["limit"]
    assert limit == then["louder[short]"].tensors[0].worst[0].limit

    project.edit("counter.py", "argmin", "argmax")
    assert "the case's host changed" in project.run()["torch[short]"]["message"]


def test_results_of_format_1_open_whole(tmp_path):
    assert not main(["report", str(HERE / "results.json"), "-o", str(tmp_path)])
    old, new = (json.loads((folder / "results.json").read_bytes()) for folder in (HERE, tmp_path))
    assert is_part_of(old["results"], new["results"])
