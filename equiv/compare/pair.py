"""One tensor from both sides at one step, with the measurements that several rules need."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from equiv.compare.limits import Floor, Limit, NoFloor
from equiv.compare.masks import mask_level
from equiv.compare.measure import Worst, all_ratios, blocks, find_worst
from equiv.compare.sampling import SAMPLE, sample_positions
from equiv.records.tensors import Array, Precision

NEGLIGIBLE: dict[Precision, float] = {"float32": 2e-5, "float16": 0.02, "bfloat16": 0.1}
"""Limits below this are never wide: that much noise on silence comes from the activation functions alone."""
SAME_MASK = 0.01
"""Two masks agree if they differ by less than this share."""


class Powers(NamedTuple):
    """Sums of squares, without the masks that both sides agree on."""

    signal: float
    noise: float

    @property
    def relative_error(self) -> float:
        if not self.noise:
            return 0.0
        return math.sqrt(self.noise / self.signal) if self.signal else math.inf

    @property
    def snr(self) -> float:
        return -20 * math.log10(self.relative_error) if self.relative_error else math.inf


class Witnesses(NamedTuple):
    """Elements in which an error in proportion to the tensor would show."""

    values: Array
    limits: Array


@dataclass(frozen=True, eq=False)
class Pair:
    """Both tensors have one shape, are not empty, and are zero outside `valid`."""

    step: int
    expected: Array
    actual: Array
    valid: Array | None
    floor: Floor | NoFloor
    limit: Limit
    """What single elements are measured against, whether or not they are held to it."""
    precision: Precision
    allow_nan: bool

    @property
    def count(self) -> int:
        return self.expected.size if self.valid is None else int(np.count_nonzero(self.valid))

    @cached_property
    def worst(self) -> Worst:
        return find_worst(self.expected, self.actual, self.limit, self.allow_nan)

    @cached_property
    def ratios(self) -> Array:
        return all_ratios(self.expected, self.actual, self.limit, self.allow_nan)

    @cached_property
    def mask_level(self) -> float:
        return mask_level(self.expected)

    @cached_property
    def powers(self) -> Powers:
        return powers(self.expected, self.actual, self.mask_level)

    @property
    def is_silence(self) -> bool:
        """Whether signal and error are both mere rounding, so that their ratio means nothing."""
        if isinstance(self.floor, NoFloor):
            return False
        least = float(self.floor.levels[0])
        if self.worst.max_error > min(least, NEGLIGIBLE[self.precision]):
            return False
        return bool(np.abs(self.expected).max() <= least)

    def witnesses(self, with_greatest: bool) -> Witnesses:
        """The sample's elements that count, and perhaps the greatest, which is all that a sparse tensor has."""
        positions = sample_positions(self.expected.size)
        if with_greatest and self.expected.size > SAMPLE:
            positions = np.append(positions, _greatest(self.expected, self.mask_level))
        values = self.expected.flat[positions].astype(np.float64)
        counts = np.isfinite(values) & (values > self.mask_level)
        if self.valid is not None:
            counts &= self.valid.flat[positions]
        return Witnesses(values[counts], self.limit.at(values[counts], positions[counts]))


def _greatest(tensor: Array, level: float) -> list[int]:
    if level == -math.inf:
        return [int(tensor.argmin()), int(tensor.argmax())]
    ordinary = np.isfinite(tensor) & (tensor > np.float64(level))
    return [int(np.where(ordinary, np.abs(tensor), 0).argmax())]


def signal_of(expected: Array, actual: Array, level: float) -> tuple[Array, Array]:
    """Both runs in float64, without special values and the masks that they agree on."""
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    masked = (expected <= level) & (np.abs(actual / expected - 1) < SAME_MASK)
    kept = np.isfinite(expected) & ~masked
    return expected[kept], actual[kept]


def powers(expected: Array, actual: Array, level: float) -> Powers:
    signal = noise = 0.0
    for _, wanted, got in blocks(expected, actual):
        # float32 is several times faster, and will do unless the squares leave its range.
        if level > -math.inf or not 1e-12 < float(wanted @ wanted) < 1e30:
            wanted, got = signal_of(wanted, got, level)
        errors = got - wanted
        signal += float(wanted @ wanted)
        noise += float(errors @ errors)
    return Powers(signal, noise)
