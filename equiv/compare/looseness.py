"""Noticing a stated tolerance that is far looser than any correct runtime needs."""

from dataclasses import replace

import numpy as np

from equiv.compare.budgets import similarity
from equiv.compare.limits import NoFloor
from equiv.compare.pair import Pair
from equiv.compare.sampling import sample_of
from equiv.records.tolerance import Tolerance

LOOSE = 100


class LoosenessTracker:
    """The share of a stated tolerance that rounding alone could use, on this backend or another."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._can_be_loose = any((tolerance.atol, tolerance.rtol, tolerance.snr, tolerance.cosine))
        self._has_floats = False
        self._needed = 0.0

    def add(self, pair: Pair) -> None:
        self._has_floats = True
        if isinstance(pair.floor, NoFloor) or not self.is_loose(0):
            return
        sample = sample_of(pair.expected).astype(np.float64)
        sample = sample[np.isfinite(sample)]
        at_the_floor = sample + pair.floor.by_magnitude(sample) * np.resize([1, -1], sample.size)
        rounded = replace(pair, expected=sample, actual=at_the_floor, valid=None)
        uses = [use.ratio for *_, use in similarity("", rounded, self._tolerance.model_copy(update={"each": None}))]
        if self._tolerance.has_limit:
            uses.append(rounded.worst.ratio)
        self._needed = max(self._needed, *uses)

    def is_loose(self, used: float) -> bool:
        return self._can_be_loose and self._has_floats and max(self._needed, used) * LOOSE < 1

    def warning(self, name: str, max_error: float) -> str:
        return (
            f"the tolerance of '{name}' ({self._tolerance}) is more than {LOOSE} times looser than needed: "
            f"the greatest error is {max_error:.2g}. Tighten it, or remove it to use the calibrated one."
        )
