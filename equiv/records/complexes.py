"""Complex tensors as a runtime without the type holds them: real, with a last axis of 2."""

import numpy as np

from equiv.records.tensors import Array


def as_pairs(values: Array) -> Array:
    """A real tensor is left as it is."""
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def from_pairs(values: Array) -> Array:
    """A tensor that is not made of pairs is left as it is."""
    if values.dtype.kind != "f" or values.shape[-1:] != (2,):
        return values
    parts = np.ascontiguousarray(values, np.promote_types(values.dtype, np.float32))
    return parts.view(np.promote_types(parts.dtype, np.complex64)).reshape(values.shape[:-1])
