"""What a lossy model is measured against, whether or not its case states a budget."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from equiv.backends.entry import Entry
from equiv.case import Case
from equiv.case.stream.recording import Recording
from equiv.compare import ComparisonResult, resolve
from equiv.compare.loss import BUDGET_MARGIN_DB
from equiv.compare.quantized_state import LEAST_STATE_DB
from equiv.records.results import TensorResult
from equiv.records.tolerance import Tolerance

HEALTHY_DB = 30.0
"""What a remedy has to reach for a tensor that has no budget."""
RUINED_DB = 12.0
"""Below this, the error is over a quarter of the signal, and no budget is offered."""


class Quality(NamedTuple):
    """Sorts the worst first."""

    is_intact: bool
    """It has no dead part, NaN or infinity."""
    snr: float
    """Of the worst tensor, at its worst step."""
    meets_goal: bool

    @property
    def has_dead_part(self) -> bool:
        return not self.is_intact and self.snr > -math.inf

    def __str__(self) -> str:
        if self.snr == -math.inf:
            return "NaN or infinity"
        figure = "no error" if self.snr == math.inf else f"{self.snr:.1f} dB"
        return figure if self.is_intact else f"{figure} and a part stuck at one value"


def tolerance_to_paste(entry: Entry, measured: Mapping[str, float]) -> dict[str, dict[str, Any]]:
    """The entry's own, and a budget under each of these SNRs, with room for another processor's rounding."""
    stated = {name: tolerance.model_dump(exclude_defaults=True) for name, tolerance in entry.target.tolerance.items()}
    return stated | {name: {"snr": math.floor(snr - BUDGET_MARGIN_DB)} for name, snr in measured.items()}


def stated_tolerances(case: Case, entry: Entry, recording: Recording) -> dict[str, Tolerance]:
    """For the tensors that are held to more than their noise floor."""
    found = resolve([*recording.outputs, *recording.state], case.tolerance, entry.target.tolerance)
    return {name: tolerance for name, tolerance in found.items() if not tolerance.is_plain}


def with_goal(case: Case, entry: Entry, recording: Recording) -> Entry:
    """The entry with a healthy SNR for each output that has no budget. State has only to stay intact."""
    healthy = dict.fromkeys(recording.outputs, Tolerance(snr=HEALTHY_DB))
    healthy |= dict.fromkeys(recording.state, Tolerance(snr=LEAST_STATE_DB))
    return entry.changed(tolerance=healthy | stated_tolerances(case, entry, recording))


def quality_of(outcome: ComparisonResult, watched: Collection[str]) -> Quality:
    tensors = [tensor for tensor in outcome.tensors if tensor.name in watched]
    snr = min(map(_snr, tensors), default=math.inf)
    return Quality(snr > -math.inf and not any(tensor.dead_part for tensor in tensors), snr, outcome.verdict == "pass")


def _snr(tensor: TensorResult) -> float:
    """A stated budget may be for each slice, which the tensor's own figure is not."""
    measured = [budget.measured for budget in tensor.budgets if budget.key == "snr"]
    return min([*measured, math.inf if tensor.snr is None else tensor.snr])
