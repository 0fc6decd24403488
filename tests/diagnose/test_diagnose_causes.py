"""Causes, advice, and the promise that a diagnosis does no harm."""

import time

import pytest

import equiv
from equiv.diagnose import diagnose_error, mismatch
from equiv.diagnose.run import DiagnosisRun
from equiv.records.errors import TimedOut

IMAGE = {"x": [1, 2, 4, 4]}
PRODUCT = {"x": [4, 4], "y": [4]}
DYNAMO = {"exporter": "dynamo"}


def notes(result):
    return "\n".join(result.diagnosis.notes)


def test_a_fusion_that_is_wrong_is_blamed_on_the_optimizer(failure):
    diagnosis = failure("TransposedMatVec", options=DYNAMO, inputs=PRODUCT).diagnosis
    assert (diagnosis.cause, diagnosis.module) == ("optimizer", "")
    assert diagnosis.advice == ("this schedule passes with `optimization: none`",)


def test_an_overflow_in_float16_is_blamed_on_the_precision(failure):
    diagnosis = failure("overflow", "torch", {"precision": "float16"}, IMAGE).diagnosis
    assert (diagnosis.cause, diagnosis.module) == ("precision", "1.1")
    in_float32, kept = diagnosis.advice
    assert in_float32 == "this schedule passes with `precision: float32`"
    assert kept.endswith(" dB: it passes with `keep_float32: ['1.1']`")


def test_errors_that_only_add_up_are_drift(failure, model):
    options = {"model": model("Integrator", leak=3e-4)}
    keys = {"tolerance": {"level": {"atol": 1e-3}}, "schedules": {"long": {"steps": 8}}}
    result = failure("Integrator", options=options, state={"level": [1, 4]}, **keys)
    assert result.tensors[1].first_bad_step == 3
    assert result.diagnosis.cause == "drift"


def test_a_step_that_is_wrong_on_the_references_state_is_not_drift(failure, model):
    result = failure("Stack", options={"model": model("Stack", wrong="always")}, state={"cache": [1, 4]})
    assert result.diagnosis.cause == "step"
    assert not result.diagnosis.advice


def test_state_in_a_buffer_is_named_with_the_line_that_writes_it(failure):
    result = failure("Counter", "ncnn")
    assert (result.diagnosis.cause, result.diagnosis.code) == ("hidden_state", "self.total = y.detach()")
    assert "the buffer `total`, which changes between calls" in notes(result)


def test_an_error_gets_advice_only_if_it_passes(failure):
    keys = {"options": DYNAMO, "inputs": {"x": [1, 4]}}
    passing = failure("Lookup", schedules={"one": {"steps": 1}}, **keys)
    assert passing.stage == "convert"
    assert passing.diagnosis.advice == ("this schedule passes with `exporter: torchscript`",)

    frozen = failure("Lookup", schedules={"both branches": {"steps": 12}}, **keys)
    assert not frozen.diagnosis.advice
    assert "also differs with `exporter: torchscript`" in notes(frozen)


def test_nothing_is_tried_after_a_timeout():
    assert diagnose_error(None, None, None, TimedOut("convert", "timed out after 1 s while converting")) is None


def test_a_bug_in_the_diagnosis_is_not_hidden_as_a_note(failure, model, monkeypatch):
    monkeypatch.setattr(mismatch, "in_float32", lambda entry: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failure(model("Gain", wrong="exported"))


def test_a_diagnosis_that_hangs_is_cut_short_and_the_next_check_passes(failure, model, monkeypatch):
    watch_clock = DiagnosisRun._watch_clock

    def out_of_time_while_watching(self, activity):
        if "comparing the variant's modules" in activity:
            self._started = time.monotonic() - 1000
        watch_clock(self, activity)

    monkeypatch.setattr(DiagnosisRun, "_watch_clock", out_of_time_while_watching)
    result = failure("HangsWhenWatched")
    assert (result.verdict, result.diagnosis.cause, result.diagnosis.module) == ("mismatch", "step", None)
    assert "Cannot tell the module: the diagnosis used up its" in notes(result)
    assert equiv.check(equiv.Case(model=model("Gain"), inputs={"x": {"shape": [1, 4]}}), "torch").passed


def test_a_model_that_is_slow_to_calibrate_is_given_the_time(failure, monkeypatch):
    watch_clock, delays = DiagnosisRun._watch_clock, [300]

    def slow_to_calibrate(self, activity):
        if "calibrating" in activity and delays:
            self._started -= delays.pop()
        watch_clock(self, activity)

    monkeypatch.setattr(DiagnosisRun, "_watch_clock", slow_to_calibrate)
    result = failure("TransposedMatVec", options=DYNAMO, inputs=PRODUCT)
    assert not delays
    assert result.diagnosis.confirmed, notes(result)


def test_the_precision_is_blamed_for_what_the_search_finds(model):
    backends = {"half": {"use": "torch", "precision": "float16"}}
    case = equiv.Case(model=model("overflow"), inputs={"x": {"shape": IMAGE["x"]}}, backends=backends)
    assert equiv.check(case, "half", "explore").diagnosis.cause == "precision"


def test_every_operator_that_ncnn_lacks_is_named_at_once(failure):
    result = failure("Unsupported", "ncnn")
    assert all(name in result.message for name in ("torch.gt", "aten::sort", "torch.where"))
    assert result.diagnosis.code == "return torch.where(x > 0, x, x.sort().values)"
    assert result.diagnosis.operator == "torch.Tensor.gt"
    assert all(f"So does {name} at" in notes(result) for name in ("torch.Tensor.sort", "torch.where"))
