"""Whether two calibrations of one stream would judge alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

from equiv.compare.calibration import Calibration
from equiv.compare.limits import Floor, NoFloor
from equiv.compare.measure import real
from equiv.compare.sampling import sample_of, sample_positions
from equiv.compare.spreads import Spreads
from equiv.records.arithmetic import Arithmetic
from equiv.records.tensors import Array, Step

USUAL_FACTOR, GREATEST_FACTOR = 1.4, 6
"""How far apart one tensor's floors may lie, over all steps and at any one, and still count as the same."""


@dataclass
class _Distance:
    """In octaves, between one kind of limit of one tensor in the two calibrations."""

    total: float = 0.0
    greatest: float = 0.0
    steps: int = 0

    def add(self, octaves: float) -> None:
        self.total += octaves
        self.greatest = max(self.greatest, abs(octaves))
        self.steps += 1

    @property
    def is_small(self) -> bool:
        usual = abs(self.total) / self.steps
        return usual <= math.log2(USUAL_FACTOR) and self.greatest <= math.log2(GREATEST_FACTOR)


def tensors_with_other_floors(steps: Iterable[tuple[Step, Step]]) -> list[str]:
    """Each pair is a stored step and a fresh one."""
    distances: dict[tuple[str, str, str], _Distance] = defaultdict(_Distance)
    for stored, fresh in steps:
        for precision, floors in fresh.floors.items():
            for name, packed in floors.items():
                then, now = Calibration.unpack(stored.floors[precision][name]), Calibration.unpack(packed)
                for limit, apart in _differences(then, now, real(fresh.expected[name])):
                    distances[name, precision, limit].add(apart)
    return list(dict.fromkeys(name for (name, *_), distance in distances.items() if not distance.is_small))


def _differences(then: Calibration, now: Calibration, expected: Array) -> Iterator[tuple[str, float]]:
    """For each kind of limit, by how many octaves the stored one is wider."""
    yield "unseen", 0.0 if then.unseen == now.unseen else math.inf
    for arithmetic in get_args(Arithmetic):
        stored, fresh = then.floor(arithmetic), now.floor(arithmetic)
        if isinstance(stored, NoFloor) or isinstance(fresh, NoFloor):
            yield f"{arithmetic} worst", 0.0 if type(stored) is type(fresh) else math.inf
            continue
        yield f"{arithmetic} worst", _worst_apart(stored, fresh, expected)
        if stored.spreads and fresh.spreads:  # A golden leaves out those that would cost too much.
            yield f"{arithmetic} typical", _typical_apart(stored.spreads, fresh.spreads)


def _worst_apart(stored: Floor, fresh: Floor, expected: Array) -> float:
    sample, positions = sample_of(expected), sample_positions(expected.size)
    shared = np.log2(stored.by_magnitude(sample) / fresh.by_magnitude(sample))
    own = np.log2(stored.at(sample, positions) / fresh.at(sample, positions))
    # Whether one element is found at an edge is luck, and changes its limit vastly. That must not count for all.
    return float(np.mean(shared + np.clip(own - shared, -2, 2)))


def _typical_apart(stored: Spreads, fresh: Spreads) -> float:
    first, second = stored.sample(), fresh.sample()
    moved = (first > 0) & (second > 0)
    return float(np.median(np.log2(first[moved] / second[moved]))) if moved.any() else 0.0
