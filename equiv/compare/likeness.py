"""Whether two calibrations of one stream would judge alike."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from equiv.compare.doubts import sample_of
from equiv.compare.limits import NoFloor, unpack
from equiv.compare.measure import real
from equiv.records.tensors import Array, Step

USUAL_FACTOR, GREATEST_FACTOR = 1.4, 6
"""How far apart one tensor's floors may lie, over all steps and at any one. Another CPU moves them less than this."""


def tensors_with_other_floors(steps: Iterable[tuple[Step, Step]]) -> list[str]:
    """Each pair is a stored step and a fresh one."""
    octaves: dict[tuple[str, str], list[float]] = defaultdict(list)
    for stored, fresh in steps:
        for precision, floors in fresh.floors.items():
            for name, floor in floors.items():
                octaves[name, precision].append(
                    _octaves_apart(stored.floors[precision][name], floor, fresh.expected[name])
                )
    return list(dict.fromkeys(name for (name, _), apart in octaves.items() if not _are_close(apart)))


def _octaves_apart(stored: Array, fresh: Array, expected: Array) -> float:
    first, second = unpack(stored), unpack(fresh)
    if isinstance(first, NoFloor) or isinstance(second, NoFloor):
        return 0.0 if type(first) is type(second) else math.inf
    sample = sample_of(real(expected))
    return float(np.log2(first.by_magnitude(sample) / second.by_magnitude(sample)).mean())


def _are_close(octaves: list[float]) -> bool:
    usual, greatest = abs(sum(octaves)) / len(octaves), max(map(abs, octaves))
    return usual <= math.log2(USUAL_FACTOR) and greatest <= math.log2(GREATEST_FACTOR)
