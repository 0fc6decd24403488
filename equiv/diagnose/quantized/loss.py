"""Saying that a model is quantised, what it loses, and which budget would hold it to that."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from equiv.backends.entry import Entry
from equiv.case.document import dump_inline
from equiv.case.loading import DerivedCase
from equiv.case.stream.recording import RecordedSchedule
from equiv.compare import ComparisonResult
from equiv.compare.decisions import decisions_change
from equiv.compare.loss import BUDGET_MARGIN_DB
from equiv.compare.quantized_state import is_only_rounded
from equiv.diagnose.quantized.gauges import Padding, changed_decisions, measure, padding_of
from equiv.diagnose.quantized.goal import RUINED_DB, stated_tolerances, tolerance_to_paste
from equiv.records.errors import StageError
from equiv.records.results import Budget, TensorResult
from equiv.records.tolerance import Tolerance
from equiv.runner import CaseRunner
from equiv.runner.export.plan import ExportPlan
from equiv.runner.jobs import Place, WorkerContext, job
from equiv.runner.runtime import Converted

GROWTH_DB = 3.0
LOSSLESS_DB = 90.0
MOST_LISTED = 12
NEEDS_A_BUDGET = (
    "This model is quantised, so it loses more than float rounding does. "
    "It needs a budget: a `tolerance` that states the loss you accept."
)
PART_NEEDS_A_BUDGET = (
    "This part is quantised, so it loses more than float rounding does. "
    "It needs a budget: best the application's `result`, or else a `tolerance` of its own."
)


def is_quantization_loss(runner: CaseRunner, entry: Entry, outcome: ComparisonResult) -> bool:
    """Whether only values differ, and the entry's model is quantised where the reference is not."""
    only_values_differ = not outcome.unpaired and all(tensor.worst or tensor.dead_part for tensor in outcome.failing)
    return only_values_differ and is_quantized(runner, entry)


def is_quantized(runner: CaseRunner, entry: Entry) -> bool:
    target = entry.target
    if target.precision == "int8":
        return True
    with suppress(StageError):
        if target.artifact:
            return runner.once(
                ("is quantized", entry.name), lambda: runner.run(_is_quantized_file, entry, runner.convert(entry))
            )
        if target.model:
            ask = partial(runner.run, _is_fake, entry, runner.plan(entry).plan, runner.streams()[0])
            return runner.once(("is quantized", entry.name), ask)
    return False


@job(Place.RUNTIME, "load", "reading the artifact")
def _is_quantized_file(_: WorkerContext, entry: Entry, converted: Converted) -> bool:
    return any(map(entry.create().is_quantized, converted.files))


@job(Place.MODEL, "reference", "looking for imitated quantisation")
def _is_fake(context: WorkerContext, entry: Entry, plan: ExportPlan, stream: RecordedSchedule) -> bool:
    from equiv.diagnose.quantized.variants import is_fake_quantized  # Only the worker imports torch.

    return is_fake_quantized(context, entry, plan, stream)


def describe_loss(runner: CaseRunner, entry: Entry, stream: RecordedSchedule, outcome: ComparisonResult) -> str:
    stated = stated_tolerances(runner.case, entry, stream.recording)
    unbudgeted = [tensor for tensor in outcome.failing if tensor.name not in stated and tensor.snr is not None]
    measured = measure(runner, entry, runner.convert(entry), stream)
    failing = {tensor.name for tensor in outcome.failing}
    lossy = [tensor for tensor in measured if tensor.name in failing]
    is_part = isinstance(runner.case, DerivedCase)
    needs_budget = PART_NEEDS_A_BUDGET if is_part else NEEDS_A_BUDGET
    lines = [needs_budget if unbudgeted else "This model is quantised."]
    lines += [f"  {tensor.name}: {_figures(tensor)}" for tensor in lossy[:MOST_LISTED]]
    if len(lossy) > MOST_LISTED:
        lines.append(f"  and {len(lossy) - MOST_LISTED} more")
    padded = {t.name: padding for t in lossy[:MOST_LISTED] if (padding := padding_of(runner, entry, stream, t))}
    lines += [_in_padding(name, padding, is_part) for name, padding in padded.items()]
    if unbudgeted and not padded:  # A budget that is wide enough for the padding would hide much in the rest.
        lines.append(_suggestion(runner, entry, measured, stated, [tensor.name for tensor in unbudgeted]))
    return "\n".join(lines)


def _figures(tensor: TensorResult) -> str:
    snr = _snr_budget(tensor)
    if snr is None:
        return f"{tensor.problem}. No budget covers that; compare the scores that it is made from."
    figures = [f"SNR {snr.measured:.1f} dB at its worst step ({snr.step}), {snr.median:.1f} dB at its median"]
    for budget in tensor.budgets:
        if budget.decisions is not None:
            figures.append(f"{budget.key} flips in {budget.measured:,.0f} of {budget.decisions:,}")
    if snr.trend is None:
        figures.append("too few steps to tell whether the loss grows")
    elif snr.trend <= -GROWTH_DB:
        figures.append(f"the loss grows along the stream, by {-snr.trend:.0f} dB from its first third to its last")
    else:
        figures.append("the loss is steady along the stream")
    return "; ".join(filter(None, [*figures, tensor.dead_part]))


def _snr_budget(tensor: TensorResult) -> Budget | None:
    return next((budget for budget in tensor.budgets if budget.key == "snr"), None)


def _in_padding(name: str, padding: Padding, is_part: bool) -> str:
    fact = (
        f"The loss of '{name}' lies mostly in padding: by '{padding.rule.source}', the rest has {padding.snr:.1f} dB."
    )
    if is_part:  # An application has no `valid`.
        return f"{fact} A budget under `result` counts only what the application reads."
    line = dump_inline({name: padding.rule.model_dump(exclude_none=True)})
    return f"{fact} If nothing reads the padding, add `valid: {line}` to the case, and run it again."


def _suggestion(
    runner: CaseRunner,
    entry: Entry,
    measured: Sequence[TensorResult],
    stated: Mapping[str, Tolerance],
    unbudgeted: Sequence[str],
) -> str:
    """A budget holds for all schedules, so it comes from the worst of them."""
    tensors, converted = list(measured), runner.convert(entry)
    for other in runner.streams():
        with suppress(StageError):  # That schedule's own item reports it.
            tensors += measure(runner, entry, converted, other)
    lossy = [tensor for tensor in tensors if tensor.name in unbudgeted or (tensor.snr or 0) < LOSSLESS_DB]
    lossy = [tensor for tensor in lossy if tensor.snr is not None and tensor.name not in stated]
    outputs = {tensor.name for tensor in tensors if tensor.role == "output"}
    is_real = entry.target.precision == "int8" or entry.target.artifact
    if is_real and outputs & {*stated, *(tensor.name for tensor in lossy)}:
        lossy = [tensor for tensor in lossy if not is_only_rounded(tensor)] or lossy
    worst: dict[str, float] = {}
    for tensor in lossy:
        if tensor.dead_part:
            return f"The loss is too great for a budget: part of '{tensor.name}' is stuck at one value."
        worst[tensor.name] = min(tensor.snr or 0, worst.get(tensor.name, LOSSLESS_DB))
    name = min(worst, key=worst.__getitem__)
    if worst[name] < RUINED_DB:
        return f"The loss is too great for a budget: on some step '{name}' has only {worst[name]:.1f} dB."
    block = tolerance_to_paste(entry, worst)
    flips = changed_decisions(runner, entry, converted)
    return "\n".join(
        [
            *([decisions_change(flips)] if flips else []),
            f"If that loss is acceptable, put this under '{entry.name}'. "
            f"It leaves a margin of {BUDGET_MARGIN_DB} dB below the worst step of any schedule.",
            "tolerance:",
            *(f"  {dump_inline(name)}: {dump_inline(keys)}" for name, keys in block.items()),
        ]
    )
