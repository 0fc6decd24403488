"""How much of a tensor is lost, whether or not rounding explains it.

A loss is measured against the tensor's size, which is its root mean square on the schedule where that is greatest.
One stream cannot know that, so it says at which size its loss would no longer matter.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from equiv.compare.decisions import decisions_change, flipped_decision
from equiv.compare.limits import JUMP_SLACK, Floor
from equiv.compare.measure import errors_of, real
from equiv.compare.pair import NEGLIGIBLE, Pair, Powers, counts_as_signal, mask_level
from equiv.compare.spreads import sample_of
from equiv.compare.valid import ValidParts
from equiv.records.findings import Finding
from equiv.records.results import Role
from equiv.records.tensors import Array, Precision, Step

RUINOUS_DECIBELS = 20
RUINOUS = 1 / 10 ** (RUINOUS_DECIBELS / 20)
"""No output may lose this share of its size at any step."""
CLOSE: dict[Precision, float] = {"float32": 1e-3, "float16": 10**-1.5, "bfloat16": 10**-1.5}
"""A backend that loses no more than this agrees, however wide the floor: 60 dB, or 30 dB."""
BUDGET_MARGIN_DB = 3


@dataclass(frozen=True)
class Weakness:
    """A weakness in one tensor's pass."""

    tensor: str
    finding: Finding
    void_at_size: float = math.inf
    """It is none if the tensor reaches this size on some schedule."""


@dataclass(frozen=True)
class StepLoss:
    step: int
    error: float
    """The root mean square."""
    signal: float
    """The same of the expected values."""
    index: tuple[int, ...]
    """Of the element that is furthest off."""
    expected: float
    actual: float


class LossTracker:
    def __init__(self, name: str, role: Role, precision: Precision, allows_outliers: bool) -> None:
        self._name = name
        self._is_output = role == "output"
        self._precision = precision
        self._allows_outliers = allows_outliers
        self._squares = self._count = 0.0
        self._worst: dict[float, StepLoss] = {}
        """For each share, the greatest loss among the steps that lose more than that share of their own values."""
        self._least_snr = math.inf
        self._max_error = 0.0
        self._first_flip = ""

    def add(self, pair: Pair) -> None:
        self._squares += pair.powers.signal
        self._count += pair.count
        self._max_error = max(self._max_error, pair.worst.max_error)
        if pair.powers.relative_error <= CLOSE[self._precision]:
            return
        if not pair.is_silence:
            self._least_snr = min(self._least_snr, pair.powers.snr)
        if (
            self._is_output
            and not self._first_flip
            and (key := flipped_decision(self._name, pair.expected, pair.actual))
        ):
            self._first_flip = f"the {key} of '{self._name}' first flips at step {pair.step}"
        loss = self._without_flips(pair)
        for share in (CLOSE[self._precision], RUINOUS):
            if loss.error > share * loss.signal and (share not in self._worst or loss.error > self._worst[share].error):
                self._worst[share] = loss

    def over(self, share: float) -> StepLoss | None:
        """The worst step, if it loses more than this share of the tensor's size on this stream."""
        loss = self._worst.get(share)
        is_noise_on_zeros = not self._squares and self._max_error <= NEGLIGIBLE[self._precision]
        return loss if loss and loss.error > share * self._size and not is_noise_on_zeros else None

    def describe(self, loss: StepLoss) -> str:
        """The step, the place, and a tolerance that would allow the loss."""
        name = self._name
        caveat = f"{decisions_change(self._first_flip)} " if self._first_flip else ""
        snr = Powers(max(loss.signal, self._size) ** 2, loss.error**2).snr
        decibels = self._least_snr - BUDGET_MARGIN_DB
        budget = f"snr: {math.floor(decibels)}" if 1 <= decibels < math.inf else f"atol: {2 * self._max_error:.1e}"
        return (
            f"At step {loss.step} only {snr:.1f} dB are left, and {name}{list(loss.index)} is {loss.actual:.4g} "
            f"for {loss.expected:.4g}. {caveat}If that will do, state `tolerance: {{'{name}': {{{budget}}}}}`."
        )

    @property
    def _size(self) -> float:
        return math.sqrt(self._squares / max(self._count, 1))

    def _without_flips(self, pair: Pair) -> StepLoss:
        expected, actual = pair.expected.reshape(-1), pair.actual.reshape(-1)
        errors = errors_of(expected, actual, pair.allow_nan)
        errors[~counts_as_signal(expected, actual, pair.mask_level)] = 0
        if self._allows_outliers:
            errors[pair.ratios > 1] = 0
        if isinstance(pair.floor, Floor):
            errors[_flips(errors, pair.floor)] = 0
        at = int(errors.argmax())
        index = tuple(int(i) for i in np.unravel_index(at, pair.expected.shape))
        error, signal = (math.sqrt(squares / pair.count) for squares in (errors @ errors, pair.powers.signal))
        return StepLoss(pair.step, error, signal, index, expected.item(at), actual.item(at))


def _flips(errors: Array, floor: Floor) -> Array | slice:
    """The elements that went over an edge or a tie.

    Probes exaggerate rounding, so a runtime moves a smooth result less than they do, and a chaotic one by any
    amount. Only a jump has the same height in both.
    """
    if len(floor.indices):
        inside = floor.indices < errors.size
        listed: Array = floor.indices[inside]
        flipped: Array = listed[_is_the_jump(errors[listed], floor.exceptions[inside])]
        return flipped
    return slice(None) if _jumps_as_one(errors, floor) else slice(0)


def _is_the_jump(errors: Array, limits: Array) -> Array:
    heights = errors * JUMP_SLACK / limits
    matches: Array = (heights > 0.8) & (heights < 1.15)  # A stored limit is rounded up by at most 9%.
    return matches


def _jumps_as_one(errors: Array, floor: Floor) -> bool:
    """As when a tie chooses another row of a table. Too many elements move for a floor to list them."""
    if floor.spreads is None:
        return bool(_is_the_jump(errors.max(keepdims=True), floor.levels[-1:]).item())
    sample, spreads = sample_of(errors), floor.spreads.sample()
    moved = sample > 0.1 * errors.max()
    heights = sample[moved] / spreads[moved]
    return bool(moved.any() and heights.min() > 0.8 and heights.max() < 1.7 * heights.min())


def sizes_of(steps: Iterable[Step], valid: ValidParts) -> dict[str, float]:
    """The root mean square over one stream of each tensor that has an element to compare."""
    squares: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for step in steps:
        for name, tensor in step.expected.items():
            part = valid.of(name, step)
            values = real(tensor if part is None else tensor[part]).astype(np.float64).reshape(-1)
            if values.size:
                signal = values[np.isfinite(values) & (values > mask_level(values))]
                squares[name] = squares.get(name, 0.0) + float(signal @ signal)
                counts[name] += values.size
    return {name: math.sqrt(total / counts[name]) for name, total in squares.items()}
