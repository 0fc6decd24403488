import json
import math

import pytest
from report_samples import mixed, non_finite, saying

from equiv import report
from equiv.records.errors import EquivError
from equiv.report import store


def test_a_run_survives_its_file(tmp_path):
    store.save(mixed(), tmp_path / "results.json")
    assert store.read(tmp_path / "results.json").results[:-1] == mixed().results[:-1]


def test_nan_and_infinity_stay_apart():
    tensor = store.load_result(store.dump_result(non_finite())).tensors[0]
    assert tensor.worst[0].expected == -math.inf
    assert math.isnan(tensor.worst[0].actual)
    assert tensor.series.errors[-1] == tensor.heat_map.cells[0][1] == tensor.tolerance_used == math.inf


def test_any_text_survives():
    result = saying("é \x00 \udc80 \U0001f600").results[0]
    assert store.load_result(store.dump_result(result)) == result


def test_the_file_is_strict_json_with_the_promised_fields(tmp_path):
    report.write(mixed(), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.html", "results.json", "summary.md"]
    data = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    failure = data["results"][7]
    assert data["version"] == 1
    assert failure.items() >= {"case": "cases/zoo.case.yaml", "backend": "ncnn", "schedule": "ragged"}.items()
    assert failure.items() >= {"verdict": "mismatch", "stage": "compare", "message": "1 of 2 tensors differs"}.items()
    assert failure["tensors"][0].keys() >= {"name", "role", "passed", "first_bad_step", "max_abs_error"}
    assert failure["diagnosis"].items() >= {"cause": "step", "module": "layers.1.norm"}.items()
    assert data["results"][8]["tensors"][0]["tolerance_used"] is None


def test_the_promised_fields_alone_make_a_report(tmp_path):
    tensor = {"name": "h", "role": "state", "passed": False, "max_abs_error": None, "tolerance_used": None}
    item = {
        "case": "a.case.yaml",
        "backend": "b",
        "schedule": "s",
        "verdict": "mismatch",
        "tensors": [tensor],
        "new": 1,
    }
    (tmp_path / "lean.json").write_text(json.dumps({"version": 1, "results": [item]}))
    report.write(store.read(tmp_path / "lean.json"), tmp_path)
    assert "1 of 1 check failed" in (tmp_path / "summary.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{"version": 1, "results": [{"ca', "cut short"),
        (b"", "cut short"),
        (b"\x89PNG\xff", "not a results file"),
        (b"[" * 100_000, "not a results file"),
        (b"[1]", "not a results file"),
        (b'{"version": "1.2.0"}', "not a results file"),
        (b'{"version": 2, "results": {}}', "newer .* Upgrade"),
        (b'{"version": 1}', "damaged.*results: Field required"),
        (b'{"version":1,"results":[{"case":"a","backend":"b","schedule":"s","verdict":"ok"}]}', "results.0.verdict"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, complaint):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(EquivError, match=rf"bad\.json.*{complaint}"):
        store.read(tmp_path / "bad.json")


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EquivError, match="cannot write"):
        report.write(mixed(), tmp_path / "file" / "reports")
