"""Lists of tensors, which loops use to collect their results. An element not yet written is all zeros."""

from collections.abc import Sequence

import numpy as np

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array


@kernel
def make_list(init_length: Array, elem_shape: Sequence[Array | str], dynamic_length: Array, dtype: str) -> list[Array]:
    """A size that is only known later is given as a name."""
    return [np.zeros([1 if isinstance(size, str) else int(size) for size in elem_shape])] * int(init_length)


@kernel
def list_length(ls: list[Array]) -> int:
    return len(ls)


@kernel
def list_write(ls: list[Array], index: Array, value: Array) -> list[Array]:
    result = ls + [np.zeros_like(value)] * (int(index) + 1 - len(ls))
    result[int(index)] = value
    return result


@kernel
def list_read(ls: list[Array], index: Array) -> Array:
    return ls[int(index)]


@kernel
def list_scatter(ls: list[Array], indices: Array, value: Array) -> list[Array]:
    for index, element in zip(indices, value, strict=True):
        ls = list_write(ls, index, element)
    return ls


@kernel
def list_gather(ls: list[Array], indices: Array) -> Array:
    return np.stack([ls[index] for index in indices])
