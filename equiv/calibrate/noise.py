"""Random errors of the size that rounding makes, the same on every run."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from equiv.compare.measure import MASK
from equiv.records.tensors import Array, Precision


@dataclass(frozen=True)
class Format:
    unit: float
    """The unit roundoff."""
    tiny: float
    """Numbers smaller than this lose relative precision, or are flushed to zero."""
    whole: float
    """Whole numbers up to this are taken for counts. Greater ones are as likely to be whole for lack of digits."""
    gain: float
    """The deviation given to one rounding, in units. A true one has about 0.4, so this holds the safety margin."""

    @property
    def rounding(self) -> float:
        return self.unit * self.gain


FORMATS: dict[Precision, Format] = {
    "float32": Format(2.0**-24, 2.0**-126, 2.0**20, 3.0),
    "float16": Format(2.0**-11, 2.0**-14, 2.0**11, 2.0),
    "bfloat16": Format(2.0**-8, 2.0**-126, 2.0**8, 1.5),
}
SINGLE = FORMATS["float32"]
_NARROW = {torch.float16: FORMATS["float16"], torch.bfloat16: FORMATS["bfloat16"]}

SUMMING = 2.0
"""The deviation given to a sum, in units for each square root of its length. A plain loop has 0.3."""

_POOL = 2**17 - 1


@cache
def _pool() -> Array:
    """Twice over, so that a run can start anywhere. Uniform, since a rounding error has no tail."""
    values = np.random.default_rng(0).uniform(-math.sqrt(3), math.sqrt(3), _POOL).astype(np.float32)
    return np.concatenate([values, values])


class Noise:
    """One probe's errors. Mirrored, they are the same errors with the opposite sign."""

    def __init__(self, precision: Precision, seed: int, mirrored: bool = False) -> None:
        self.format = FORMATS[precision]
        self._seed = seed
        self._sign = -1.0 if mirrored else 1.0
        self._position = 0
        self.rewind()

    def rewind(self, stream: int = 0) -> None:
        """Repeat the errors. A runtime makes the same error on the same value, so on a steady signal they add up."""
        self._position = (self._seed * 7919 + stream * 104_729 + 1) * 2_654_435_761 % 2**32

    def summing(self, terms: float) -> float:
        """The relative error inside an operator, which works in float32 whatever it stores."""
        return math.hypot(SINGLE.rounding, SUMMING * SINGLE.unit * math.sqrt(terms))

    def rounding(self, tensor: Tensor, terms: float = 0) -> float:
        """The relative error of a stored result."""
        return max(self.format.rounding, _NARROW.get(tensor.dtype, SINGLE).rounding, self.summing(terms))

    def draw(self, like: Array, deviation: float) -> Array:
        self._position = (self._position * 1_664_525 + 1_013_904_223) % 2**32
        start = (self._position >> 8) % _POOL
        run = _pool()[start : start + min(like.size, _POOL)]
        values = run if like.size <= _POOL else np.resize(run, like.size)
        return values.reshape(like.shape) * np.float32(self._sign * deviation)

    def relative(self, values: Array, deviation: float) -> Array:
        errors = self.draw(values, deviation)
        if self.format.tiny > SINGLE.tiny:  # A tiny number loses digits, and may vanish, but it keeps its sign.
            errors = np.maximum(errors * (1 + self.format.tiny / np.maximum(np.abs(values), self.format.tiny**2)), -1)
        return errors * values

    def is_exact(self, values: Array) -> Array:
        """Counts, lengths, positions and masks, which every runtime gets exactly."""
        whole: Array = np.rint(values) == values
        if np.count_nonzero(whole):
            whole = whole & ((np.abs(values) <= self.format.whole) | (values.real <= MASK))
        return whole


def is_float(value: object) -> bool:
    """Whether this is a tensor that noise can be added to."""
    return (
        isinstance(value, Tensor)
        and (value.is_floating_point() or value.is_complex())
        and value.layout == torch.strided
        and not value.is_nested
    )


def read(tensor: Tensor) -> Array:
    """The values, without a copy where numpy has the type."""
    return (tensor.float() if tensor.dtype in _NARROW else tensor).numpy(force=True)


def add(tensor: Tensor, values: Array, errors: Array) -> None:
    """Change a tensor in place, given what `read` gave for it. Infinities stay as they are."""
    finite = np.isfinite(errors)
    np.add(values, errors, out=values, where=np.count_nonzero(finite) == finite.size or finite)
    if tensor.dtype in _NARROW:
        tensor.copy_(torch.from_numpy(values))
