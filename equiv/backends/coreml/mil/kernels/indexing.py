"""Slices, gathers and scatters.

From iOS 17 on, gathers and scatters have the input `validate_indices`, and a negative index is out of bounds.
Core ML leaves the result of such an index undefined, so here it is an error whatever that input says.
"""

from typing import Any

import numpy as np

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array

COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


def region(
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> tuple[int | slice, ...]:
    """A masked bound is open, and a squeezed axis keeps only the position where it begins."""
    options = (stride, begin_mask, end_mask, squeeze_mask)
    columns = ([None] * len(begin) if option is None else option.tolist() for option in options)
    return tuple(
        (0 if from_start else start)
        if squeezed
        else slice(None if from_start else start, None if to_end else stop, step)
        for start, stop, step, from_start, to_end, squeezed in zip(begin.tolist(), end.tolist(), *columns, strict=True)
    )


@kernel
def slice_by_index(x: Array, **bounds: Array) -> Array:
    """Value inference cannot slice a float16 or a bool down to a scalar."""
    return x[region(**bounds)]


@kernel
def slice_update(x: Array, update: Array, **bounds: Array) -> Array:
    result, where = x.copy(), region(**bounds)
    result[where] = update.reshape(np.shape(result[where]))
    return result


@kernel
def slice_by_size(x: Array, begin: Array, size: Array) -> Array:
    """A size of -1 takes the rest. Value inference does so for a size of 0 too."""
    rest = x[tuple(slice(start, None) for start in begin.tolist())]
    return rest[tuple(slice(None if length == -1 else length) for length in size.tolist())]


def checked(indices: Array, validate_indices: Array | None) -> Array:
    if validate_indices is not None and indices.size and indices.min() < 0:
        raise IndexError(f"index {indices.min()} is negative, which is undefined from iOS 17 on")
    return indices


def positions(indices: Array, axis: Array) -> tuple[Array, ...]:
    """The full coordinates of indices that run along one axis."""
    grid = list(np.indices(indices.shape, sparse=True))
    grid[int(axis)] = indices
    return tuple(grid)


@kernel
def gather(
    x: Array, indices: Array, axis: Array, batch_dims: Array | int = 0, validate_indices: Array | None = None
) -> Array:
    at = axis % x.ndim
    if not batch_dims:
        return np.take(x, checked(indices, validate_indices), int(at))
    items = zip(x, indices, strict=True)
    return np.stack([gather(item, chosen, at - 1, batch_dims - 1, validate_indices) for item, chosen in items])


@kernel
def gather_along_axis(x: Array, indices: Array, axis: Array, validate_indices: Array | None = None) -> Array:
    return x[positions(checked(indices, validate_indices), axis)]


@kernel
def gather_nd(x: Array, indices: Array, batch_dims: Array | int = 0, validate_indices: Array | None = None) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batch, *np.moveaxis(checked(indices, validate_indices), -1, 0))])


def scattered(data: Array, where: tuple[Any, ...], updates: Array, mode: str) -> Array:
    result = data.copy()
    if mode == "update":
        result[where] = updates
    else:
        COMBINE[mode].at(result, where, updates)
    return result


@kernel
def scatter(
    data: Array, indices: Array, updates: Array, axis: Array, mode: str, validate_indices: Array | None = None
) -> Array:
    where = (*[slice(None)] * (int(axis) % data.ndim), checked(indices, validate_indices))
    return scattered(data, where, updates, mode)


@kernel
def scatter_along_axis(
    data: Array, indices: Array, updates: Array, axis: Array, mode: str, validate_indices: Array | None = None
) -> Array:
    """Value inference ignores `mode`."""
    return scattered(data, positions(checked(indices, validate_indices), axis), updates, mode)


@kernel
def scatter_nd(data: Array, indices: Array, updates: Array, mode: str, validate_indices: Array | None = None) -> Array:
    return scattered(data, tuple(np.moveaxis(checked(indices, validate_indices), -1, 0)), updates, mode)


@kernel
def one_hot(indices: Array, one_hot_vector_size: Array, axis: Array, on_value: Array, off_value: Array) -> Array:
    is_hot = indices[..., None] == np.arange(int(one_hot_vector_size))
    return np.moveaxis(np.where(is_hot, on_value, off_value), -1, int(axis))
