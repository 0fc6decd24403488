"""Experiments that ask whether a comparison means what it seems to. Each only adds findings."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from equiv.backends.entry import Entry
from equiv.case import EXPLORE
from equiv.case.stream.recording import RecordedSchedule
from equiv.checking.evidence import Evidence
from equiv.checking.ready_made import untried
from equiv.records.errors import CaseError, DeviceError, StageError, draws_random_numbers
from equiv.records.findings import Finding
from equiv.runner import CaseRunner
from equiv.runner.jobs import Place, WorkerContext, job
from equiv.runner.overflows import overflows
from equiv.runner.runtime import Converted, last_execution, step_seconds
from equiv.runner.sizes import size_of
from equiv.sessions.contract import UNKNOWN, Execution

ONLY_STORED = (
    "float16 was asked for, but this CPU computed in float32 and only stored weights and some tensors in float16. "
    "Check it with a 'device' that has float16 arithmetic, such as an ARM board."
)


@job(Place.REFERENCE, "reference", "looking for state that is not carried")
def look_for_state(context: WorkerContext) -> tuple[Finding, ...]:
    from equiv.reference.uncarried import call_findings

    reference = context.reference
    return tuple(call_findings(reference))


@job(Place.REFERENCE, "reference", "looking for random numbers")
def look_for_randomness(context: WorkerContext, stream: RecordedSchedule) -> tuple[set[str], str]:
    """The results that depend on random numbers, and where those are drawn."""
    from equiv.reference.randomness import random_results

    reference = context.reference
    return random_results(reference, stream.recording)


def cross_examine(runner: CaseRunner, entry: Entry, evidence: Evidence) -> None:
    if evidence.outcome and not entry.is_reference:
        _note_execution(runner, entry, evidence)
        _note_costs(runner, entry, evidence)
    if (stream := evidence.stream) is None:
        return
    evidence.findings += _uncarried_state(runner)
    if entry.is_reference:
        return
    if entry.target.artifact and not (evidence.error or evidence.has_mismatch):
        try:
            evidence.findings += untried(runner, entry)
        except StageError as error:
            evidence.stopped(error)
    if evidence.error or evidence.has_mismatch:
        evidence.findings += _randomness(runner, stream, evidence)
        _note_quantization_loss(runner, entry, stream, evidence)
    elif entry.target.precision == "float16" and evidence.item.computed_in != "float16":
        evidence.findings += _overflow(runner, entry, stream, evidence.item.runtime)


def _uncarried_state(runner: CaseRunner) -> tuple[Finding, ...]:
    try:
        return runner.once("uncarried state", lambda: runner.run(look_for_state))
    except StageError as error:
        return (Finding("uncarried_state", f"cannot tell whether the case leaves out any state: {error}"),)


def _note_execution(runner: CaseRunner, entry: Entry, evidence: Evidence) -> None:
    try:
        execution = runner.run(last_execution, entry)
    except StageError as error:
        if not evidence.has_mismatch:
            evidence.stopped(error)
        return
    evidence.describe(computed_in=execution.computed_in, provider=execution.provider)
    evidence.findings += _not_as_asked(entry.target.precision, execution)


def _note_costs(runner: CaseRunner, entry: Entry, evidence: Evidence) -> None:
    evidence.describe(size_bytes=size_of(runner, entry))
    if not evidence.error and evidence.item.schedule != EXPLORE:  # The search's last stream may be of any size.
        with suppress(StageError):  # A time decides nothing.
            evidence.describe(step_seconds=runner.run(step_seconds, entry))


def _not_as_asked(precision: str, execution: Execution) -> Iterator[Finding]:
    unmet = execution.unmet_with(precision)
    if "device" in unmet:
        yield Finding("not_as_asked", unmet["device"], "load")
    if "precision" not in unmet:
        if execution.computed_in == UNKNOWN and precision != "float32":
            yield Finding("other_precision", f"the runtime does not say whether it computed in {precision}.")
    elif (precision, execution.computed_in) == ("float16", "float32"):
        # That is what such a model does on most CPUs, and a second look rules out overflow.
        yield Finding("other_precision", execution.unmet.get("precision", ONLY_STORED))
    elif precision == "float32":  # Its floors are the narrowest, so they have excused nothing.
        yield Finding("other_precision", unmet["precision"])
    else:
        yield Finding("not_as_asked", unmet["precision"], "load")


def _overflow(runner: CaseRunner, entry: Entry, stream: RecordedSchedule, runtime: str) -> Iterator[Finding]:
    """A pass in float16 means nothing if it is owed to the range of float32."""
    target = entry.target
    try:
        places = overflows(runner, entry, stream)
    except StageError as error:
        yield Finding("overflow", f"cannot tell whether the model would overflow float16: {error}", "run")
        return
    if not places:
        return
    if target.artifact and runner.run(_has_float32_parts, entry, runner.convert(entry)):
        advice = "The artifact is right only if it keeps that in float32, which this run cannot show."
    else:
        advice = (
            f"That did not show here, as {runtime} used float32 for it. Where it does not, the results "
            "are wrong. Scale those values down, keep their modules in float32, or ship float32."
        )
    message = f"the model overflows float16, whose greatest number is 65504: {'; '.join(places)}.\n{advice}"
    yield Finding("overflow", message, "run")


@job(Place.RUNTIME, "load", "reading the artifact")
def _has_float32_parts(_: WorkerContext, entry: Entry, converted: Converted) -> bool:
    return any(map(entry.create().has_float32_parts, converted.files))


def _randomness(runner: CaseRunner, stream: RecordedSchedule, evidence: Evidence) -> Iterator[Finding]:
    """A backend that fails on a model which draws random numbers is not to blame."""
    if isinstance(evidence.error, CaseError | DeviceError):
        return
    try:
        find = partial(runner.run, look_for_randomness, stream)
        random, where = runner.once(("randomness", stream.recording.path), find)
    except StageError:
        return
    failing = {tensor.name for tensor in evidence.outcome.failing} if evidence.outcome else random
    if failing and failing <= random:
        yield Finding("random_numbers", draws_random_numbers(where))
    elif failing & random:
        yield Finding("remark", f"As for {', '.join(sorted(failing & random))}, {draws_random_numbers(where)}")


def _note_quantization_loss(runner: CaseRunner, entry: Entry, stream: RecordedSchedule, evidence: Evidence) -> None:
    """A quantised model is expected to miss its noise floors, and the question is by how much."""
    from equiv.diagnose.quantized import (
        describe_loss,
        is_quantization_loss,  # A green run need not load it.
    )

    outcome = evidence.outcome
    if outcome and outcome.failing and not evidence.is_random and is_quantization_loss(runner, entry, outcome):
        evidence.is_quantization_loss = True
        try:
            evidence.remark(describe_loss(runner, entry, stream, outcome))
        except StageError as error:
            evidence.remark(f"This model is quantised, and its loss could not be measured: {error}")
