"""Lists of tensors, which loops use to collect their results. None stands for an element not yet written."""

from typing import Any

import numpy as np

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array

Tensors = list[Array | None]


@kernel
def make_list(init_length: Array, **element_type: Any) -> Tensors:
    return [None] * int(init_length)


@kernel
def list_length(ls: Tensors) -> int:
    return len(ls)


@kernel
def list_write(ls: Tensors, index: Array, value: Array) -> Tensors:
    result = ls + [None] * (int(index) + 1 - len(ls))
    result[int(index)] = value
    return result


@kernel
def list_read(ls: Tensors, index: Array) -> Array:
    value = ls[int(index)]
    if value is None:
        raise IndexError(f"element {index} is read before it is written")
    return value


@kernel
def list_scatter(ls: Tensors, indices: Array, value: Array) -> Tensors:
    for index, element in zip(indices, value, strict=True):
        ls = list_write(ls, index, element)
    return ls


@kernel
def list_gather(ls: Tensors, indices: Array) -> Array:
    return np.stack([list_read(ls, index) for index in indices])
