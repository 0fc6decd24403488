"""How far each element of a tensor may be off: as a case states it, or as calibration found it."""

import math
import struct
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from equiv.records.tensors import Array

_MEASURED, _FAILED = b"\0", b"\1"
_CODES_PER_OCTAVE = 8
_EXCEPTION = np.dtype([("index", "<u4"), ("code", "<i2")])
_LONGEST_REASON = 300


@dataclass(frozen=True)
class Stated:
    atol: float
    rtol: float

    @property
    def least(self) -> float:
        return self.atol

    @property
    def is_flat(self) -> bool:
        return not self.rtol

    def of(self, expected: Array, start: int = 0) -> Array:
        limits: Array = np.abs(expected)
        limits *= self.rtol
        limits += self.atol
        return limits

    def covers(self, expected: Array, errors: Array, ratio: float) -> bool:
        """Whether every error is surely within `ratio` times its limit, found faster than the limits are."""
        spare = np.abs(expected)
        spare *= ratio * self.rtol
        spare -= errors
        return bool(spare.min() >= -ratio * self.atol)


@dataclass(frozen=True, eq=False)
class Floor:
    """How far rounding can move one tensor at one step.

    Limits rise with the expected magnitude, in a few levels, so that huge elements do not hide errors in small ones.
    Elements that are far less certain than their peers, such as those at a rounding edge, are listed one by one.
    """

    levels: Array
    """Ascending limits."""
    edges: Array = field(default_factory=lambda: np.empty(0))
    """The magnitude at which each level but the first begins; powers of two."""
    indices: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """Of the exceptions, in the flattened tensor, ascending."""
    exceptions: Array = field(default_factory=lambda: np.empty(0))

    @property
    def least(self) -> float:
        return float(self.levels[0])

    @property
    def greatest(self) -> float:
        return float(self.exceptions.max(initial=self.levels[-1]) if len(self.indices) else self.levels[-1])

    @property
    def is_flat(self) -> bool:
        return not len(self.edges) and not len(self.indices)

    def of(self, expected: Array, start: int = 0) -> Array:
        """The limits of a run of flattened elements that begins at `start`."""
        limits = self.by_magnitude(expected)
        if len(self.indices):
            inside = slice(*self.indices.searchsorted((start, start + len(expected))))
            where = self.indices[inside] - start
            limits[where] = np.maximum(limits[where], self.exceptions[inside])
        return limits

    def covers(self, expected: Array, errors: Array, ratio: float) -> bool:
        """Whether every error is surely within `ratio` times its limit, found faster than the limits are."""
        sizes, (*lower, top) = np.abs(expected), (self.levels * ratio).tolist()
        return bool(errors.max() <= top) and not any(
            ((errors > level) & (sizes < edge)).any() for level, edge in zip(lower, self.edges.tolist(), strict=True)
        )

    def by_magnitude(self, expected: Array) -> Array:
        return self.levels[self.edges.searchsorted(np.abs(expected), "right")]

    def pack(self) -> Array:
        """Bytes: a tag, the number of levels, their limits and edges as 16-bit logarithms, then the exceptions."""
        codes = [math.ceil(math.log2(level) * _CODES_PER_OCTAVE) for level in self.levels.tolist()]
        codes += [round(math.log2(edge)) for edge in self.edges.tolist()]
        packed = _MEASURED + struct.pack(f"<B{len(codes)}h", len(self.levels), *codes)
        if len(self.indices):
            exceptions = np.empty(len(self.indices), _EXCEPTION)
            exceptions["index"] = self.indices
            exceptions["code"] = np.ceil(np.log2(self.exceptions) * _CODES_PER_OCTAVE)
            packed += exceptions.tobytes()
        return np.frombuffer(packed, np.uint8)


@dataclass(frozen=True)
class NoFloor:
    reason: str = ""

    def pack(self) -> Array:
        return np.frombuffer(_FAILED + self.reason.encode(errors="replace")[:_LONGEST_REASON], np.uint8)


Limit = Stated | Floor


def unpack(packed: Array | None) -> Floor | NoFloor:
    return NoFloor("it has no noise floor") if packed is None else _unpack(packed.tobytes())


@lru_cache(maxsize=256)
def _unpack(data: bytes) -> Floor | NoFloor:
    if data[:1] == _FAILED:
        return NoFloor(data[1:].decode(errors="ignore"))
    count = data[1] if data[:1] == _MEASURED and len(data) > 1 else 0
    end = 4 * count
    if not count or len(data) < end or (len(data) - end) % _EXCEPTION.itemsize:
        return NoFloor("its stored noise floor cannot be read")
    codes = np.frombuffer(data[2:end], "<i2")
    levels, edges = np.exp2(codes[:count] / _CODES_PER_OCTAVE), np.exp2(codes[count:], dtype=np.float64)
    if len(data) == end:
        return Floor(levels, edges)
    exceptions = np.frombuffer(data[end:], _EXCEPTION)
    return Floor(levels, edges, exceptions["index"].astype(np.int64), np.exp2(exceptions["code"] / _CODES_PER_OCTAVE))
