"""Random errors of the size that rounding makes, the same on every run."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from equiv.records.tensors import Array, Precision


@dataclass(frozen=True)
class Format:
    unit: float
    """The unit roundoff."""
    tiny: float
    """Numbers smaller than this lose relative precision, or are flushed to zero."""


FORMATS: dict[Precision, Format] = {
    "float32": Format(2.0**-24, 2.0**-126),
    "float16": Format(2.0**-11, 2.0**-14),
    "bfloat16": Format(2.0**-8, 2.0**-126),
}
SINGLE = FORMATS["float32"]
_NARROW = {torch.float16: FORMATS["float16"], torch.bfloat16: FORMATS["bfloat16"]}

ROUNDING = 2.5
"""The deviation given to one rounding, in units. A true one has about 0.4, so this holds the safety margin."""
SUMMING = 0.9
"""The same for a sum, for each square root of its length. Runtimes accumulate in float32 at any precision."""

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

    def rounding(self, tensor: Tensor) -> float:
        return ROUNDING * max(self.format.unit, _NARROW.get(tensor.dtype, SINGLE).unit)

    def summing(self, tensor: Tensor, terms: float) -> float:
        return math.hypot(self.rounding(tensor), SUMMING * SINGLE.unit * math.sqrt(terms))

    def draw(self, like: Array, deviation: float) -> Array:
        self._position = (self._position * 1_664_525 + 1_013_904_223) % 2**32
        start = (self._position >> 8) % _POOL
        run = _pool()[start : start + min(like.size, _POOL)]
        values = run if like.size <= _POOL else np.resize(run, like.size)
        return values.reshape(like.shape) * np.float32(self._sign * deviation)

    def relative(self, values: Array, deviation: float) -> Array:
        errors = self.draw(values, deviation)
        if self.format.tiny > SINGLE.tiny:
            return errors * (values + np.sign(values) * self.format.tiny)  # type: ignore[no-any-return]
        return errors * values  # type: ignore[no-any-return]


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
    np.add(values, errors, out=values, where=np.isfinite(errors))
    if tensor.dtype in _NARROW:
        tensor.copy_(torch.from_numpy(values))
