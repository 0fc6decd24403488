"""Measuring a loss in the terms that fit each tensor: decisions only of scores, and padding apart."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from equiv.backends.entry import Entry
from equiv.case.schema import Valid
from equiv.case.stream.recording import RecordedSchedule, Recording
from equiv.compare import ComparisonResult
from equiv.compare.decisions import gauge_for
from equiv.compare.valid import ValidParts
from equiv.diagnose.quantized.goal import stated_tolerances
from equiv.records.errors import CaseError, StageError
from equiv.records.results import TensorResult
from equiv.records.tolerance import Tolerance
from equiv.runner import CaseRunner, runtime
from equiv.runner.jobs import Place, WorkerContext, job
from equiv.runner.runtime import Converted

PADDING_DB = 3.0
"""Leaving the padding out must gain this much for it to be mentioned."""


class Padding(NamedTuple):
    rule: Valid
    snr: float
    """Outside it, at the worst step."""


def measure(runner: CaseRunner, entry: Entry, converted: Converted, stream: RecordedSchedule) -> Sequence[TensorResult]:
    """Run the stream under budgets that are there only to be measured."""
    gauged = entry.changed(tolerance=_gauges(runner, entry, stream.recording))
    key = "loss", entry.name, repr(entry.target), stream.recording.path
    return runner.once(key, lambda: runner.compare(gauged, converted, stream)).tensors


def changed_decisions(runner: CaseRunner, entry: Entry, converted: Converted) -> str:
    """Over all schedules, in a clause. Empty if none changes."""
    flips: Counter[str] = Counter()
    made: Counter[str] = Counter()
    for stream in runner.streams():
        with suppress(StageError):  # That schedule's own item reports it.
            for tensor in measure(runner, entry, converted, stream):
                for budget in (budget for budget in tensor.budgets if budget.decisions):
                    flips[decision := f"the {budget.key} of '{tensor.name}'"] += int(budget.measured)
                    made[decision] += budget.decisions or 0
    return " and ".join(f"{name} flips in {count:,} of {made[name]:,}" for name, count in flips.items() if count)


def _gauges(runner: CaseRunner, entry: Entry, recording: Recording) -> dict[str, Tolerance]:
    first = next(iter(recording)).expected
    gauges = dict.fromkeys(recording.state, Tolerance(snr=1))
    gauges |= {name: gauge_for(name, first[name]) for name in recording.outputs}
    for name, stated in stated_tolerances(runner.case, entry, recording).items():
        gauges[name] = stated.model_copy(update={"snr": 1}) if stated.decides or stated.unordered else gauges[name]
    return gauges


def padding_of(runner: CaseRunner, entry: Entry, stream: RecordedSchedule, tensor: TensorResult) -> Padding | None:
    """A mask or a length of the case's, if much of the tensor's loss lies where that says there is nothing."""
    if tensor.name in runner.case.valid or tensor.snr is None or tensor.role != "output":
        return None
    gauged = entry.changed(tolerance=_gauges(runner, entry, stream.recording))
    for rule in _rules_that_cut(stream.recording, tensor.name):
        outcome = runner.run(_compare_within, gauged, runner.convert(entry), stream, tensor.name, rule)
        snr = next(found.snr for found in outcome.tensors if found.name == tensor.name)
        if snr is not None and snr >= tensor.snr + PADDING_DB:
            return Padding(rule, snr)
    return None


def _rules_that_cut(recording: Recording, name: str) -> Iterator[Valid]:
    first = next(iter(recording))
    for source, values in {**first.feed, **first.expected}.items():
        if source != name and re.search(r"mask|valid", source, re.I):
            rules = [Valid(mask=source), Valid(mask=source, axis=max(values.ndim - 1, 0))]
        elif source != name and re.search(r"len", source, re.I):
            rules = [Valid(length=source), Valid(length=source, axis=-1)]
        else:
            continue
        yield from (rule for rule in rules if _cuts(recording, name, rule))


def _cuts(recording: Recording, name: str, rule: Valid) -> bool:
    """Whether it fits the tensor at every step, and leaves out some of it but not all."""
    try:
        parts = (ValidParts({name: rule}).of(name, step) for step in recording)
        shares = [part.mean() for part in parts if part is not None and part.size]
    except CaseError:
        return False
    return 0 < sum(shares) < len(shares)


@job(Place.RUNTIME, "run", "measuring the loss outside the padding")
def _compare_within(
    context: WorkerContext, entry: Entry, converted: Converted, stream: RecordedSchedule, name: str, rule: Valid
) -> ComparisonResult:
    case = context.case.model_copy(update={"valid": {**context.case.valid, name: rule}})
    return runtime.compare(replace(context, case=case), entry, converted, stream)
