"""What an experiment found, as data with a code. `equiv.compare.verdict` turns an item's findings into its verdict."""

from dataclasses import dataclass
from typing import Literal, get_args

from equiv.records.errors import CaseError, DeviceError, EquivError, Stage, StageError

Stop = Literal["case_mistake", "device_failure", "stopped"]
"""No comparison could be made."""

Mismatch = Literal["reference_moved", "differs"]

WeaknessCode = Literal["ruinous_loss", "unjudged", "not_compared", "uncarried_state", "overflow", "not_as_asked"]
"""A pass would not mean what it says. That is an error, unless the case accepts it."""

Caution = Literal[
    "by_position",
    "cache_off",
    "coarse_limit",
    "constant_output",
    "dead_part",
    "empty_output",
    "erratic_host",
    "forked",
    "loose_tolerance",
    "not_in_whole",
    "older_golden",
    "one_size",
    "other_precision",
    "reproducer_fails",
    "threshold_not_crossed",
    "unseen_arithmetic",
    "whole_ends",
]
"""It fails nothing."""

WarningCode = Literal[WeaknessCode, Caution]
"""These are part of `results.json` and of case files, so none may be renamed. See docs/reference/tolerances.md."""

Code = Literal[Stop, Mismatch, WarningCode, "unavailable", "random_numbers", "remark"]
"""
- `unavailable`: the backend cannot run here.
- `random_numbers`: they explain all that failed, so the backend is not to blame.
- `remark`: a line for the item's message.
"""

STOPS: tuple[Code, ...] = get_args(Stop)
MISMATCHES: tuple[Code, ...] = get_args(Mismatch)
WEAKNESSES: tuple[Code, ...] = get_args(WeaknessCode)
WARNING_CODES: tuple[Code, ...] = get_args(WarningCode)


@dataclass(frozen=True)
class Finding:
    code: Code
    message: str
    stage: Stage = "reference"
    """At which the item fails, if this is what fails it."""

    @classmethod
    def of_error(cls, error: EquivError) -> "Finding":
        stage = error.stage if isinstance(error, StageError) else "reference"
        if isinstance(error, CaseError):
            return cls("case_mistake", str(error), stage)
        return cls("device_failure" if isinstance(error, DeviceError) else "stopped", str(error), stage)
