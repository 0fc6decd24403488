"""Reasons why a comparison may not mean what it seems to. Each adds a warning, or changes the verdict."""

from dataclasses import replace
from functools import partial

from equiv.backends.named import NamedBackend
from equiv.checking.checked import Checked
from equiv.compare import ComparisonResult
from equiv.export.plan import ExportPlan
from equiv.jobs.context import WorkerContext
from equiv.jobs.reference import calls
from equiv.jobs.runtime.loading import last_execution
from equiv.records.errors import CaseError, DeviceError, StageError, draws_random_numbers
from equiv.runner import CaseRunner
from equiv.stream.recording import RecordedSchedule

ONLY_STORED = (
    "float16 was asked for, but this CPU computed in float32 and only stored weights and some tensors in float16. "
    "Check it with a 'device' that has float16 arithmetic, such as an ARM board."
)


def with_caveats(runner: CaseRunner, entry: NamedBackend, checked: Checked) -> Checked:
    checked = _with_uncarried_state(runner, checked)
    if entry.is_reference:
        return checked
    for caveat in (_with_execution, _unless_overflowing, _unless_random, _with_quantization_loss):
        checked = caveat(runner, entry, checked)
    return checked


def _with_uncarried_state(runner: CaseRunner, checked: Checked) -> Checked:
    if checked.stream is None:
        return checked
    try:
        return checked.warning(*runner.once("doubts", lambda: runner.with_reference(calls.doubts)))
    except StageError as error:
        return checked.warning(f"cannot tell whether the case leaves out any state: {error}")


def _with_execution(runner: CaseRunner, entry: NamedBackend, checked: Checked) -> Checked:
    """Say what really ran."""
    if not isinstance(checked.cause, ComparisonResult):
        return checked
    try:
        execution = runner.with_runtime(last_execution, entry)
    except StageError as error:
        return checked if checked.result.failed else Checked.stopped(checked.result, error)
    checked = checked.having(computed_in=execution.computed_in, provider=execution.provider)
    is_only_stored = (entry.target.precision, execution.computed_in) == ("float16", "float32")
    return checked.warning(ONLY_STORED) if is_only_stored else checked


def _unless_overflowing(runner: CaseRunner, entry: NamedBackend, checked: Checked) -> Checked:
    """A pass in float16 means nothing if it is owed to the range of float32."""
    result, target = checked.result, entry.target
    if not (result.passed and checked.stream and target.precision == "float16" != result.computed_in):
        return checked
    try:
        # A ready-made file is not the module that can be watched, so the reference stands in for it.
        watched = NamedBackend.reference_of(runner.case).changed(precision="float16") if target.artifact else entry
        watched = watched.changed(tolerance=target.tolerance)
        places = runner.with_fresh_model(_overflows, watched, runner.plan(watched).plan, checked.stream)
    except StageError as error:
        return checked.warning(f"cannot tell whether the model would overflow float16: {error}")
    if not places:
        return checked
    finding = f"the model overflows float16, whose greatest number is 65504: {'; '.join(places)}."
    if target.artifact and runner.with_runtime(_has_float32_parts, entry):
        return checked.warning(f"{finding} The artifact is right only if it keeps that in float32.")
    message = (
        f"{finding}\nThat did not show here, as {result.runtime} used float32 for it. Where it does not, the results "
        "are wrong. Scale those values down, or ship float32."
    )
    return Checked.stopped(result, StageError("run", message))


def _has_float32_parts(_: WorkerContext, entry: NamedBackend) -> bool:
    return bool(entry.target.artifact and entry.create().has_float32_parts(entry.target.artifact))


def _overflows(context: WorkerContext, entry: NamedBackend, plan: ExportPlan, stream: RecordedSchedule) -> list[str]:
    from equiv.export.overflow import harmful_overflows  # Only the worker imports torch.

    return harmful_overflows(context, entry, plan, stream)


def _unless_random(runner: CaseRunner, entry: NamedBackend, checked: Checked) -> Checked:
    """A backend that fails on a model which draws random numbers is not to blame."""
    result, cause, stream = checked.result, checked.cause, checked.stream
    if stream is None or not result.failed or isinstance(cause, CaseError | DeviceError):
        return checked
    try:
        find = partial(runner.with_reference, calls.randomness, stream)
        random, where = runner.once(("randomness", stream.recording.path), find)
    except StageError:
        return checked
    failing = {tensor.name for tensor in cause.failing} if isinstance(cause, ComparisonResult) else random
    if not failing & random:
        return checked
    if failing <= random:
        message = f"{draws_random_numbers(where)}\nAs it is: {result.message}"
        return Checked(checked.having(verdict="error", message=message).result)
    names = ", ".join(sorted(failing & random))
    return checked.having(message=f"{result.message}\nAs for {names}, {draws_random_numbers(where)}")


def _with_quantization_loss(runner: CaseRunner, entry: NamedBackend, checked: Checked) -> Checked:
    """A quantised model is expected to miss its noise floors, and the question is by how much."""
    outcome, stream = checked.cause, checked.stream
    if not (isinstance(outcome, ComparisonResult) and outcome.verdict == "mismatch" and stream):
        return checked
    from equiv.quantized import describe_loss, is_quantization_loss  # A green run need not load it.

    if not is_quantization_loss(runner, entry, outcome):
        return checked
    try:
        loss = describe_loss(runner, entry, stream, outcome)
    except StageError as error:
        loss = f"This model is quantised, and its loss could not be measured: {error}"
    return replace(checked, is_quantization_loss=True).having(message=f"{checked.result.message}\n{loss}")
