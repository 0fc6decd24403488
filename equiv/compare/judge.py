"""One tensor, judged step after step."""

import math
from dataclasses import replace

import numpy as np

from equiv.compare import budgets
from equiv.compare.budgets import Use
from equiv.compare.doubts import NEGLIGIBLE, Blindness, Variety, sample_of
from equiv.compare.evidence import Course, heat_map, worst_elements
from equiv.compare.limits import Floor, Limit, NoFloor, Stated, unpack
from equiv.compare.measure import Worst, all_ratios, find_worst, unequal
from equiv.records.results import Role, TensorResult
from equiv.records.tensors import Array, Precision
from equiv.records.tolerance import Tolerance

LOOSE = 100
ADRIFT = 20
"""How many times its floor a correct stream may be off, once rounding has sent its state another way."""
EXACT = Stated(0.0, 0.0)
UNLIMITED = Stated(float(np.finfo(np.float64).max), 0.0)


class Judge:
    def __init__(
        self, name: str, role: Role, tolerance: Tolerance, precision: Precision, steps: int, allow_nan: bool
    ) -> None:
        self._result = TensorResult(name, role, passed=True, rule=str(tolerance))
        self._tolerance = tolerance
        self._stated = Stated(tolerance.atol or 0.0, tolerance.rtol or 0.0) if tolerance.has_limit else None
        self._needs_floor = tolerance.limits_elements and not tolerance.has_limit
        self._is_plain = not tolerance.has_budget and tolerance.outliers is None
        self._precision = precision
        self._allow_nan = allow_nan
        self._course = Course(steps)
        self._blindness = Blindness(precision)
        self._variety = Variety()
        self._uncalibrated: str | None = None
        self._max_error = self._used = self._needed = 0.0
        self._is_exact = self._was_measured = False

    def refuse(self, step: int, problem: str) -> None:
        """Fail a step whose elements cannot be paired."""
        self._record(step, Worst(math.inf, math.inf, 0.0), math.inf)
        if self._result.passed:
            self._result = replace(self._result, passed=False, first_bad_step=step, problem=problem, share_over=1.0)

    def add(self, step: int, expected: Array, actual: Array, packed: Array | None, valid: Array | None) -> None:
        """Both tensors have one shape, and are zero outside `valid`."""
        if not expected.size:
            self._course.add(step, Worst())
        elif expected.dtype.kind in "biu":
            self._add_integers(step, expected, actual, valid)
        else:
            self._add_floats(step, expected, actual, unpack(packed), valid)

    @property
    def lost_at(self) -> int | None:
        """The step from which rounding alone decides this state, and so everything that follows from it."""
        return self._blindness.tally.first if self._result.role == "state" and self._blindness.is_fatal else None

    def result(self, lost_at: float) -> TensorResult:
        """After `lost_at`, the few probes show only some of the ways that a stream can go."""
        result = self._result
        is_calibrated = self._needs_floor and self._is_plain
        if is_calibrated and (result.first_bad_step or 0) > lost_at and self._used <= ADRIFT:
            result = TensorResult(result.name, result.role, passed=True, rule=result.rule)
        return replace(
            result,
            rule="exact" if self._is_exact else self._result.rule,
            max_abs_error=self._max_error,
            tolerance_used=self._used,
            series=self._course.series(),
        )

    def unjudged(self) -> str | None:
        name = self._result.name
        if self._uncalibrated is not None:
            why = self._uncalibrated or "calibration failed"
        elif self._blindness.is_fatal:
            why = (
                f"from step {self._blindness.tally.first}, {self._precision} rounding alone can move it about as far "
                "as its own size, so its calibrated tolerance would pass anything (chaos, jumps or cancellation)"
            )
        else:
            return None
        return f"'{name}' cannot be judged: {why}. State a `tolerance` for it, with `atol` and `rtol` or a budget."

    def warnings(self) -> list[str]:
        name, found = self._result.name, []
        if self._result.passed and self._was_measured and max(self._needed, self._used) * LOOSE < 1:
            found.append(
                f"the tolerance of '{name}' ({self._tolerance}) is more than {LOOSE} times looser than needed: "
                f"the greatest error is {self._max_error:.2g}. Tighten it, or remove it to use the calibrated one."
            )
        if self._variety.is_constant:
            found.append(f"the output '{name}' never varies, so agreement on it shows little. Try other inputs.")
        if self._blindness.tally.steps and not self._blindness.is_fatal:
            found.append(
                f"'{name}' could not be judged at {self._blindness.tally.steps} step(s), where rounding alone can "
                "move it about as far as its own size."
            )
        return found

    def _add_integers(self, step: int, expected: Array, actual: Array, valid: Array | None) -> None:
        self._is_exact = True
        differs = unequal(expected, actual).reshape(-1)
        if not differs.any():
            self._course.add(step, Worst())
            return
        gaps = np.abs(np.subtract(actual, expected, dtype=np.float64)).reshape(-1)[differs]
        error = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max()) or 1.0
        self._record(step, Worst(math.inf, error, 0.0, error), math.inf)
        if self._result.passed:
            problem = f"{differs.sum()} of {differs.size} differ, and integers and booleans must be equal"
            self._fail(step, expected, actual, np.where(differs, np.inf, 0), EXACT, valid, problem)

    def _add_floats(
        self, step: int, expected: Array, actual: Array, floor: Floor | NoFloor, valid: Array | None
    ) -> None:
        if self._result.role == "output":
            self._variety.add(expected)
        limit = self._limit(step, expected, floor, valid)
        worst = find_worst(expected, actual, limit, self._allow_nan)
        if math.isinf(worst.max_error):
            use = Use(math.inf, _special_values(expected, actual, self._allow_nan))
        elif self._is_plain:
            use = Use(worst.ratio)
        else:
            use = self._spend(expected, actual, limit, floor, worst, valid)
        if not self._needs_floor:
            self._note_need(expected, floor)
        self._record(step, worst, use.ratio)
        if use.ratio > 1 and self._result.passed:
            problem = use.problem or self._excess(expected, actual, floor, use.ratio)
            self._fail(
                step, expected, actual, all_ratios(expected, actual, limit, self._allow_nan), limit, valid, problem
            )

    def _limit(self, step: int, expected: Array, floor: Floor | NoFloor, valid: Array | None) -> Limit:
        if self._stated:
            return self._stated
        if not self._needs_floor:
            return floor if isinstance(floor, Floor) else EXACT
        if isinstance(floor, NoFloor):
            self._uncalibrated = self._uncalibrated or floor.reason
            return UNLIMITED
        self._blindness.add(step, expected, floor, valid)
        return floor

    def _spend(
        self, expected: Array, actual: Array, limit: Limit, floor: Floor | NoFloor, worst: Worst, valid: Array | None
    ) -> Use:
        """The budget of which this step used most."""
        tolerance, uses = self._tolerance, [Use(0.0)]
        if tolerance.outliers is not None:
            ratios = all_ratios(expected, actual, limit, self._allow_nan)
            uses.append(budgets.outliers(ratios, _count(expected, valid), tolerance.outliers))
        elif tolerance.limits_elements:
            uses.append(Use(worst.ratio))
        if not self._is_silence(expected, worst, floor):
            uses += budgets.similarity(expected, actual, tolerance)
        uses += budgets.decisions(self._result.name, expected, actual, tolerance, limit)
        return max(uses)

    def _is_silence(self, expected: Array, worst: Worst, floor: Floor | NoFloor) -> bool:
        """Whether signal and error are both mere rounding, so that their ratio means nothing."""
        if isinstance(floor, NoFloor) or worst.max_error > min(floor.least, NEGLIGIBLE[self._precision]):
            return False
        return bool(np.abs(expected).max() <= floor.least)

    def _note_need(self, expected: Array, floor: Floor | NoFloor) -> None:
        """Track the share of a stated tolerance that rounding alone could use, on this backend or another."""
        tolerance = self._tolerance
        self._was_measured = self._stated not in (None, EXACT) or tolerance.snr is not None or bool(tolerance.cosine)
        if isinstance(floor, NoFloor) or not self._was_measured or self._needed * LOOSE >= 1:
            return
        sample = sample_of(expected).astype(np.float64)
        sample = sample[np.isfinite(sample)]
        rounded = sample + floor.by_magnitude(sample) * np.resize([1, -1], sample.size)
        uses = [use.ratio for use in budgets.similarity(sample, rounded, tolerance)]
        if self._stated:
            uses.append(find_worst(sample, rounded, self._stated, allow_nan=True).ratio)
        self._needed = max(self._needed, *uses)

    def _excess(self, expected: Array, actual: Array, floor: Floor | NoFloor, ratio: float) -> str:
        if not self._stated:
            return f"{_times(ratio)} what rounding explains"
        phrase = "not equal, as the stated tolerance asks" if math.isinf(ratio) else f"{_times(ratio)} the tolerance"
        if isinstance(floor, NoFloor):
            return phrase
        noise = find_worst(expected, actual, floor, self._allow_nan).ratio
        return f"{phrase}, {f'{_times(noise)} what' if noise > 1 else 'but no more than'} rounding explains"

    def _record(self, step: int, worst: Worst, used: float) -> None:
        self._course.add(step, worst if self._uncalibrated is None else worst._replace(limit=math.inf))
        self._max_error = max(self._max_error, worst.max_error)
        self._used = max(self._used, used)

    def _fail(
        self, step: int, expected: Array, actual: Array, ratios: Array, limit: Limit, valid: Array | None, problem: str
    ) -> None:
        self._result = replace(
            self._result,
            passed=False,
            first_bad_step=step,
            problem=problem,
            worst=worst_elements(step, expected, actual, ratios, limit),
            share_over=int(np.count_nonzero(ratios > 1)) / _count(expected, valid),
            heat_map=heat_map(step, expected.shape, ratios),
        )


def _count(expected: Array, valid: Array | None) -> int:
    return expected.size if valid is None else int(np.count_nonzero(valid))


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if 10 <= ratio < 1e6 else f"{ratio:.3g} times"


def _special_values(expected: Array, actual: Array, allow_nan: bool) -> str:
    if (np.isnan(actual) & ~np.isnan(expected)).any():
        return "NaN where the reference has a number"
    if (np.isnan(expected) & ~np.isnan(actual)).any():
        return "a number where the reference has NaN"
    if not allow_nan and np.isnan(expected).any():
        return "NaN on both sides, which needs `allow_nan`"
    if (np.isinf(actual) & (actual != expected)).any():
        return "an infinity that the reference does not have"
    return "a finite number where the reference has an infinity"
