"""Ways in which a check can pass and mean little."""

import numpy as np

from equiv.compare.limits import Floor
from equiv.compare.measure import MASK, blocks
from equiv.records.tensors import Array, Precision

WIDE: dict[Precision, float] = {"float32": 0.1, "float16": 1.0, "bfloat16": 1.0}
"""A limit of this many times the tensor's usual magnitude judges nothing."""
NEGLIGIBLE: dict[Precision, float] = {"float32": 2e-5, "float16": 0.02, "bfloat16": 0.1}
"""Limits below this are never wide: that much noise on silence comes from the activation functions alone."""
SAMPLE = 1024
BLIND_ELEMENTS, BLIND_STEPS, BLIND_RUN = 0.25, 0.1, 8


class Blindness:
    """How much of a tensor had a noise floor that would pass anything."""

    def __init__(self, precision: Precision) -> None:
        self._wide, self._negligible = WIDE[precision], NEGLIGIBLE[precision]
        self._seen = self._run = self._longest_run = self._scales = 0
        self._shares = self._scale = 0.0
        self.steps = 0
        """Those at which most elements could not be judged."""
        self.first: int | None = None

    def add(self, step: int, expected: Array, floor: Floor, valid: Array | None) -> None:
        share = self._share(expected, floor, valid) if floor.greatest > self._negligible else 0.0
        self._seen += 1
        self._shares += share
        self._run = self._run + 1 if share > 0.5 else 0
        if self._run:
            self.steps += 1
            self._longest_run = max(self._longest_run, self._run)
        if self.first is None and share > BLIND_ELEMENTS:
            self.first = step

    @property
    def is_fatal(self) -> bool:
        return (
            self._shares > BLIND_ELEMENTS * self._seen
            or self.steps > BLIND_STEPS * self._seen
            or self._longest_run >= BLIND_RUN
        )

    def _share(self, expected: Array, floor: Floor, valid: Array | None) -> float:
        # A large prime stride visits every row and column alike.
        at = np.arange(SAMPLE) * 2_147_483_647 % expected.size if expected.size > SAMPLE else slice(None)
        sample = expected.flat[at] if valid is None else expected.flat[at][valid.flat[at]]
        if not sample.size:
            return 0.0
        sizes = np.abs(sample, dtype=np.float64)
        usual = max(self._usual(sizes[(sample > MASK) & (sizes > 0) & (sizes < np.inf)]) * self._wide, self._negligible)
        if floor.greatest <= usual:
            return 0.0
        bulk = np.mean(floor.by_magnitude(sample) > np.maximum(sizes * self._wide, usual))
        wide = floor.indices[(floor.exceptions > usual) & (floor.indices < expected.size)]
        listed = wide.size / expected.size if valid is None else valid.flat[wide].sum() / valid.sum()
        return min(float(bulk + listed), 1.0)

    def _usual(self, sizes: Array) -> float:
        """The mean magnitude now or, for a signal that is just crossing zero, over the last few steps."""
        now = float(sizes.sum()) / max(sizes.size, 1)
        self._scales = min(self._scales + 1, 8)
        self._scale += (now - self._scale) / self._scales
        return max(now, self._scale)


class Variety:
    """Whether a tensor ever changed."""

    def __init__(self) -> None:
        self._first: Array | None = None
        self._steps = 0
        self._varied = False

    def add(self, expected: Array) -> None:
        if self._varied or not expected.size:
            return
        self._steps += 1
        if self._first is None:
            self._first = expected
        elif not _same(self._first, expected):
            self._first, self._varied = None, True

    @property
    def is_constant(self) -> bool:
        if (first := self._first) is None:
            return False
        return self._steps > 1 or (first.size > 1 and _same(first, np.broadcast_to(first.flat[0], first.shape)))


def _same(first: Array, second: Array) -> bool:
    if first.shape != second.shape:  # Chunks of another size: only one value throughout counts as the same.
        value = first.flat[0]
        return all(_same(x, np.broadcast_to(value, x.shape)) for x in (first, second))
    return all(np.array_equal(x, y, equal_nan=True) for _, x, y in blocks(first, second))
