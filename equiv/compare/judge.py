"""One tensor, held to its rules step after step. Its status is decided once, when the stream has ended."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from equiv.compare.budgets import BudgetRule, LoosenessTracker
from equiv.compare.calibration import Calibration
from equiv.compare.dead import DeadSlices, DeadSliceTracker
from equiv.compare.details import ErrorSeries, heat_map, worst_elements
from equiv.compare.limits import Floor, Limit, NoFloor, Stated
from equiv.compare.loss import CLOSE, RUINOUS, LossTracker, Weakness
from equiv.compare.measure import Worst, errors_of
from equiv.compare.order import keys_for_another_order
from equiv.compare.pair import Pair
from equiv.compare.rules import (
    STATE_A_TOLERANCE,
    CalibratedRule,
    ElementwiseRule,
    ExactRule,
    Rule,
    Use,
    stated_limit,
)
from equiv.compare.trackers import ConstantOutputTracker, ResolutionTracker
from equiv.records.findings import Finding
from equiv.records.results import Role, TensorResult
from equiv.records.tensors import Arithmetic, Array, Precision
from equiv.records.tolerance import Tolerance

LOST_STATE_FACTOR = 20
"""How many times its floor a correct stream may be off, once rounding has sent its state another way."""
UNSEEN_FACTOR = 20
"""The same where the floor is only an allowance for arithmetic that calibration cannot see."""
EXACT = Stated(0.0, 0.0)
UNLIMITED = Stated(float(np.finfo(np.float64).max), 0.0)


class LostState(NamedTuple):
    """From this step on, rounding alone decides a state, and so everything that follows from it."""

    step: int
    message: str


class Judge:
    def __init__(
        self,
        name: str,
        role: Role,
        tolerance: Tolerance,
        precision: Precision,
        arithmetic: Arithmetic,
        steps: int,
        allow_nan: bool,
    ) -> None:
        self._name = name
        self._role = role
        self._tolerance = tolerance
        self._precision = precision
        self._arithmetic = arithmetic
        self._allow_nan = allow_nan

        self._stated = stated_limit(tolerance)
        self._calibrated = CalibratedRule(tolerance, precision) if tolerance.is_calibrated else None
        self._rules: list[Rule] = [self._calibrated] if self._calibrated else []
        if self._stated:
            self._rules.append(ElementwiseRule(tolerance))
        if tolerance.has_budget:
            self._rules.append(BudgetRule(name, tolerance, precision))

        self._series = ErrorSeries(steps, is_budget=tolerance.has_budget or tolerance.outliers is not None)
        self._exact = ExactRule(tolerance)
        # Whoever states a limit or a budget has said what may be lost.
        has_only_floor = tolerance.is_calibrated and not tolerance.has_budget
        self._loss = LossTracker(name, role, precision, tolerance.outliers is not None) if has_only_floor else None
        watches_slices = tolerance.has_budget or (tolerance.is_plain and role == "output")
        self._dead = DeadSliceTracker(beside_a_floor=tolerance.is_plain) if watches_slices else None
        self._resolution = ResolutionTracker()
        self._constant = ConstantOutputTracker()
        self._looseness = LoosenessTracker(tolerance)
        self._first_excess: TensorResult | None = None
        self._unseen = self._worst_problem = ""
        self._max_error = self._used = 0.0
        self._snr = math.inf
        self._has_integers = self._has_floats = False
        self.is_empty = True
        """No step has had an element to compare, or another shape."""

    def refuse(self, step: int, problem: str) -> None:
        """Fail a step whose elements cannot be paired."""
        self.is_empty = False
        self._record(step, Worst(math.inf, math.inf, 0.0), math.inf)
        if not self._first_excess:
            self._first_excess = TensorResult(self._name, self._role, False, step, problem=problem, share_over=1.0)

    def add(self, step: int, expected: Array, actual: Array, calibration: Calibration, valid: Array | None) -> None:
        """Both tensors have one shape, and are zero outside `valid`."""
        self._unseen = self._unseen or calibration.unseen
        if not expected.size or (valid is not None and not valid.any()):
            self._series.add(step, Worst())
            return
        self.is_empty = False
        floor = calibration.floor(self._arithmetic)
        paired = partial(
            Pair, step, expected, actual, valid, floor, precision=self._precision, allow_nan=self._allow_nan
        )
        if expected.dtype.kind not in "biu":
            self._add_floats(paired(self._limit(floor)))
            return
        self._has_integers = True
        if (errors := ExactRule.errors(expected, actual)) is None:
            self._series.add(step, Worst())
        else:
            self._add_unequal_integers(paired(EXACT), errors)

    @property
    def lost_state(self) -> LostState | None:
        if self._role == "state" and self._calibrated and self._calibrated.wide_floors.is_fatal:
            first = self._calibrated.wide_floors.tally.first
            return None if first is None else LostState(first, f"{self._too_wide()} {STATE_A_TOLERANCE}")
        return None

    def result(self, lost: LostState | None) -> TensorResult:
        """`lost` is the first state of the stream that was lost to rounding."""
        dead = self._dead and self._dead.worst()
        dead_part = str(dead) if dead and dead.is_substantial else ""
        if self._first_excess and not self._excuse_for_excess(lost):
            result = replace(self._first_excess, problem=self._worst_problem or self._first_excess.problem)
        elif stuck := self._stuck_part():
            result = TensorResult(self._name, self._role, False, stuck.first_step, problem=str(stuck))
        else:
            result = TensorResult(self._name, self._role, passed=True)
        return replace(
            result,
            rule=str(self._exact if self._has_integers else self._tolerance),
            max_abs_error=self._max_error,
            tolerance_used=self._used,
            series=self._series.series(),
            budgets=tuple(budget for rule in (*self._rules, self._exact) for budget in rule.budgets()),
            dead_part=dead_part,
            is_stated=not self._tolerance.is_plain,
            snr=self._snr if self._has_floats else None,
            resolution=self._resolution.resolution if self._has_floats else None,
        )

    def weakness(self, lost: LostState | None) -> Weakness | None:
        """Why finding no mismatch does not make a pass, if that is so."""
        name = self._name
        if self.is_empty and self._role != "state":
            message = (
                f"no element of '{name}' is compared on any schedule: it is empty, or outside its `valid` part, at "
                "every step. Add a schedule on which it has some, or leave it out with `ignore`."
            )
            return Weakness(name, Finding("not_compared", message), void_at_size=0)
        if reason := next(filter(None, (rule.unjudged() for rule in self._rules)), ""):
            return Weakness(name, Finding("unjudged", f"'{name}' cannot be judged: {reason}"))
        if message := self._excuse_for_excess(lost):
            return Weakness(name, Finding("unjudged", message))
        return None if self._first_excess or self._stuck_part() else self._weakness_of_loss()

    def warnings(self) -> list[Finding]:
        name, found = self._name, []
        if self.is_empty and self._role != "state":
            found.append(Finding("empty_output", f"no element of '{name}' was compared on this schedule."))
        if not self._first_excess and self._looseness.is_loose(self._used):
            found.append(Finding("loose_tolerance", self._looseness.warning(name, self._max_error)))
        if self._constant.is_constant:
            message = f"the output '{name}' never varies, so agreement on it shows little. Try other inputs."
            found.append(Finding("constant_output", message))
        if self._unseen and self._calibrated:
            message = (
                f"calibration cannot see the arithmetic of {self._unseen} inside the model, "
                "so the calibrated tolerances make only a rough allowance for that part."
            )
            found.append(Finding("unseen_arithmetic", message))
        if self._dead and self._tolerance.has_budget and (dead := self._dead.worst()):
            remedy = f" To hold each slice to the budget, add `each: {dead.axis}`."
            found.append(Finding("dead_part", f"in '{name}', {dead}.{remedy if self._tolerance.bounds_noise else ''}"))
        if self._is_coarse():
            found.append(Finding("coarse_limit", self._coarse_warning()))
        return found + [warning for rule in self._rules for warning in rule.warnings(name)]

    def _limit(self, floor: Floor | NoFloor) -> Limit:
        if self._stated:
            return self._stated
        if isinstance(floor, Floor):
            return floor
        return UNLIMITED if self._calibrated else EXACT

    def _add_unequal_integers(self, pair: Pair, errors: Array) -> None:
        error, use = float(errors.max()), self._exact.use(pair, errors)
        self._record(pair.step, Worst(use.ratio, error, 0.0, error), use.ratio)
        if use.ratio > 1 and not self._first_excess:
            self._keep_evidence(pair, np.where(errors > 0, np.inf, 0), use.problem)

    def _add_floats(self, pair: Pair) -> None:
        self._has_floats = True
        if self._role == "output":
            self._constant.add(pair.expected)
        self._looseness.add(pair)
        if self._dead:
            self._dead.add(pair)
        if math.isinf(pair.worst.max_error):
            uses = [Use(math.inf, _special_values(pair))]
            self._snr = -math.inf
        else:
            uses = [rule.check(pair) for rule in self._rules]
            if pair.powers.snr < self._snr and not pair.is_silence:
                self._snr = pair.powers.snr
            if self._loss:
                self._loss.add(pair)
        self._resolution.add(pair.step, min(use.resolution for use in uses))
        use = max(uses)
        worst = pair.worst._replace(limit=math.inf) if pair.limit is UNLIMITED else pair.worst
        if self._first_excess and self._tolerance.has_budget and use.ratio > self._used:
            self._worst_problem = f"{use.problem}, at its worst step ({pair.step})"
        self._record(pair.step, worst, use.ratio)
        if use.ratio > 1 and not self._first_excess:
            if self._tolerance.limits_elements:
                self._keep_evidence(pair, pair.ratios, use.problem)
            else:
                self._keep_greatest_errors(pair, use.problem)

    def _record(self, step: int, worst: Worst, used: float) -> None:
        self._series.add(step, worst, used)
        self._max_error = max(self._max_error, worst.max_error)
        self._used = max(self._used, used)

    def _keep_evidence(self, pair: Pair, ratios: Array, problem: str) -> None:
        self._first_excess = TensorResult(
            self._name,
            self._role,
            passed=False,
            first_bad_step=pair.step,
            problem=problem + _order_hint(pair, self._tolerance),
            worst=worst_elements(pair.step, pair.expected, pair.actual, ratios, pair.limit),
            share_over=int(np.count_nonzero(ratios > 1)) / pair.count,
            heat_map=heat_map(pair.step, pair.expected.shape, ratios),
        )

    def _keep_greatest_errors(self, pair: Pair, problem: str) -> None:
        """Under a budget alone, no element has a limit."""
        errors = errors_of(pair.expected.reshape(-1), pair.actual.reshape(-1), pair.allow_nan)
        worst = worst_elements(pair.step, pair.expected, pair.actual, errors, EXACT)
        unlimited = tuple(replace(element, limit=math.inf) for element in worst)
        self._first_excess = TensorResult(self._name, self._role, False, pair.step, problem=problem, worst=unlimited)

    def _stuck_part(self) -> DeadSlices | None:
        """A stated limit on elements says how much may be lost, and decisions alone say that values do not matter."""
        tolerance = self._tolerance
        needs_every_part = tolerance.is_plain or (tolerance.bounds_noise and not tolerance.limits_elements)
        dead = self._dead.worst() if self._dead and needs_every_part else None
        return dead if dead and dead.is_substantial else None

    def _weakness_of_loss(self) -> Weakness | None:
        """Rounding explains the error. But under a floor that would pass anything, only a close agreement will do."""
        name, close = self._name, CLOSE[self._precision]
        if (
            self._calibrated
            and self._calibrated.wide_floors.is_fatal
            and self._loss
            and (loss := self._loss.over(close))
        ):
            finding = Finding("unjudged", f"{self._too_wide()} {self._loss.describe(loss)}")
            return Weakness(name, finding, void_at_size=loss.error / close)
        if self._role != "state" and self._loss and (loss := self._loss.over(RUINOUS)):
            message = f"{self._precision} rounding ruins '{name}'. {self._loss.describe(loss)}"
            return Weakness(name, Finding("ruinous_loss", message, "compare"), void_at_size=loss.error / RUINOUS)
        return None

    def _too_wide(self) -> str:
        assert self._calibrated
        return (
            f"'{self._name}' cannot be judged: from step {self._calibrated.wide_floors.tally.first or 0}, "
            f"{self._precision} rounding alone can move it about as far as its own size (chaos, jumps or cancellation)."
        )

    def _excuse_for_excess(self, lost: LostState | None) -> str:
        """Why going over the floor is no proof of a fault, if the probes cannot have shown all that rounding does."""
        if not (self._first_excess and self._tolerance.is_plain):
            return ""
        step = self._first_excess.first_bad_step or 0
        if lost and step > lost.step and self._used <= LOST_STATE_FACTOR:
            return lost.message
        if self._unseen and self._used <= UNSEEN_FACTOR:
            return (
                f"'{self._name}' cannot be judged: at step {step} it is a little over its calibrated tolerance, "
                f"which makes only a rough allowance for {self._unseen}. {STATE_A_TOLERANCE}"
            )
        return ""

    def _is_coarse(self) -> bool:
        # Decisions and `cosine` are chosen for their blindness to scale.
        sees_scale = self._tolerance.limits_elements or self._tolerance.snr is not None
        # State is cut off from its spreads between steps, and matters through the outputs.
        is_excused = self._role == "state" and self._resolution.has_sharp_step
        return sees_scale and not (self._first_excess or is_excused) and bool(self._resolution.coarse_steps)

    def _coarse_warning(self) -> str:
        resolution = self._resolution.resolution
        what = "zeros" if resolution >= 1 else f"an error of {math.floor(resolution * 100)}%"
        if self._calibrated:
            why = f"{self._precision} rounding can move it that far. Try inputs that make it larger, or state `rtol`."
        else:
            why = f"its tolerance ({self._tolerance}) allows that much."
        return f"{what} would be within the limit of '{self._name}' at {self._resolution.coarse_steps}: {why}"


def _order_hint(pair: Pair, tolerance: Tolerance) -> str:
    if tolerance.unordered or not tolerance.limits_elements or pair.limit is UNLIMITED:
        return ""
    limits = pair.witnesses(with_greatest=True).limits
    keys = keys_for_another_order(pair.expected, pair.actual, float(np.median(limits)) if len(limits) else 0.0)
    return f"; these are the expected values in another order, which the tolerance {{{keys}}} allows" if keys else ""


def _special_values(pair: Pair) -> str:
    expected, actual = pair.expected, pair.actual
    if (np.isnan(actual) & ~np.isnan(expected)).any():
        return "NaN where the reference has a number"
    if (np.isnan(expected) & ~np.isnan(actual)).any():
        return "a number where the reference has NaN"
    if not pair.allow_nan and np.isnan(expected).any():
        return "NaN on both sides, which needs `allow_nan`"
    if (np.isinf(actual) & (actual != expected)).any():
        return "an infinity that the reference does not have"
    return "a finite number where the reference has an infinity"
