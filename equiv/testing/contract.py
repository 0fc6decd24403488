"""The backend contract, as tests."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from equiv.backends.entry import Entry
from equiv.backends.quantizer import KEEP
from equiv.backends.registry import backend_class
from equiv.case import Case
from equiv.case.stream.files import convert
from equiv.checking import check
from equiv.records.results import Result
from equiv.runner import CaseRunner, Settings
from equiv.runner.jobs import Place, WorkerContext, job
from equiv.runner.runtime import Converted

MODELS = "equiv.testing.models"
RAGGED = {
    "model": f"{MODELS}:CachedConv",
    "inputs": {"x": {"shape": [1, 3, "time"]}},
    "state": {"cache": {"shape": [1, 3, 2]}},
    "outputs": ["y"],
    "schedules": {"ragged": {"chunks": [8, 1, 5, 8]}, "even": {"chunk": 3, "steps": 2}},
}
EVEN = {**RAGGED, "schedules": {"even": {"chunk": 3, "steps": 3}}}


class BackendContract:
    """Subclass this as `Test...`, and set `backend` to the name of an entry point."""

    backend: ClassVar[str]
    options: ClassVar[Mapping[str, Any]] = {}

    @pytest.fixture(autouse=True)
    def _available(self) -> None:
        backend = backend_class(self.backend)
        if reason := backend.unavailable() or backend.missing_converter():
            pytest.skip(reason)

    @property
    def stream(self) -> Mapping[str, Any]:
        """A case with state that the backend can convert."""
        return RAGGED if backend_class(self.backend).has_dynamic_axes else EVEN

    def case(self, keys: Mapping[str, Any], **options: Any) -> Case:
        return Case.model_validate({**keys, "backends": {"it": {"use": self.backend, **self.options, **options}}})

    def result(self, keys: Mapping[str, Any], **options: Any) -> Result:
        return check(self.case(keys, **options), "it", diagnose=False)

    def assert_passes(self, keys: Mapping[str, Any], **options: Any) -> None:
        result = self.result(keys, **options)
        assert result.passed, result.message

    def test_carries_state_over_chunks_of_any_size(self) -> None:
        result = self.result(RAGGED)
        if backend_class(self.backend).has_dynamic_axes or result.passed:
            assert result.passed, result.message
            return
        assert (result.verdict, result.stage) == ("error", "convert"), result.message
        assert "dynamic axis" in result.message
        self.assert_passes(EVEN)

    def test_runs_the_model_that_it_is_given(self) -> None:
        result = self.result(self.stream, model=f"{MODELS}:StaleCachedConv")
        assert {tensor.name: tensor.first_bad_step for tensor in result.tensors} == {"cache": 0, "y": 1}, result.message

    def test_unread_repeated_and_returned_tensors(self) -> None:
        block = {"shape": [2, 3, 4]}
        state = {"idle": {"shape": [1, 4], "range": [1, 2]}, "total": block}
        self.assert_passes({"model": f"{MODELS}:Awkward", "inputs": {"x": block, "un read": block}, "state": state})

    def test_integers(self) -> None:
        inputs = {"tokens": {"shape": [1, 5], "dtype": "int64", "range": [0, 10]}}
        state = {"count": {"shape": [1], "dtype": "int64"}}
        self.assert_passes({"model": f"{MODELS}:Tokens", "inputs": inputs, "state": state})

    def test_every_precision_that_it_declares(self) -> None:
        for precision in backend_class(self.backend).precisions:
            budget = {"*": {"snr": 10}} if precision == "int8" else {}  # Quantisation is no rounding noise.
            keys = {"model": f"{MODELS}:Dense", "inputs": {"x": {"shape": [2, 32]}}, "tolerance": budget}
            result = self.result(keys, precision=precision)
            if _lacks_the_type(result):
                continue
            assert result.passed, result.message
            assert (result.tensors[0].max_abs_error > 1e-5) == (precision != "float32"), f"it is not in {precision}"

    def test_what_is_kept_in_float32_loses_nothing(self) -> None:
        backend = backend_class(self.backend)
        if KEEP not in backend.Options.model_fields:
            pytest.skip(f"it has no option '{KEEP}'")
        keys = {"model": f"{MODELS}:Branches", "inputs": {"x": {"shape": [2, 32]}}, "tolerance": {"*": {"snr": 10}}}
        for precision in sorted(set(backend.precisions) - {"float32"}):
            result = self.result(keys, precision=precision, keep_float32=["kept"])
            if not (_lacks_the_type(result) or f"cannot keep anything out of {precision}" in result.message):
                assert result.passed, result.message
                assert [tensor.max_abs_error > 1e-5 for tensor in result.tensors] == [False, True], precision

    def test_a_moved_artifact_loads_and_its_results_last(self, tmp_path: Path) -> None:
        case = self.case(self.stream)
        entry = Entry.of(case, "it")
        with CaseRunner(case, Settings()) as runner:
            made = runner.convert(entry)
            assert made.folder
            moved = Path(shutil.move(made.folder, tmp_path / "ä b,c"), made.artifact.relative_to(made.folder))
            assert runner.run(_broken_promises, entry, Converted(moved, made.names)) == []

    def test_a_file_that_is_no_model_is_an_error(self, tmp_path: Path) -> None:
        (tmp_path / "model").write_text("not a model")
        result = self.result(self.stream, artifact=tmp_path / "model")
        assert (result.verdict, result.stage) == ("error", "load"), result.message


def _lacks_the_type(result: Result) -> bool:
    """A processor may lack a narrow one, if the backend says so."""
    says_so = result.stage == "load" and f"cannot compute in {result.precision}" in result.message
    return says_so and result.precision != "float32"


@job(Place.RUNTIME, "run", "trying the session")
def _broken_promises(_: WorkerContext, entry: Entry, converted: Converted) -> list[str]:
    signature = converted.names.signature
    session = entry.create().load(converted.artifact, signature)
    session.reset()
    generator = np.random.default_rng(0)

    def feed() -> dict[str, Any]:
        values = {port.name: generator.standard_normal(port.shape).astype(port.dtype) for port in signature.inputs}
        return {name: convert(values[name], of.dtype or "float32", "") for name, of in session.inputs.items()}

    given = feed()
    results = session.run(copies := {name: values.copy() for name, values in given.items()})
    kept = {name: values.copy() for name, values in results.items()}
    later = session.run(feed())
    promises = {
        "the outputs are the signature's": set(results) == {port.name for port in signature.outputs},
        "inputs are left alone": all(np.array_equal(given[name], copies[name]) for name in given),
        "results outlive the next call": all(np.array_equal(kept[name], results[name]) for name in kept),
        "a call sees its own inputs": not any(np.array_equal(kept[name], later[name]) for name in kept),
    }
    return [promise for promise, held in promises.items() if not held]
