"""Operators that only move values. Where value inference exists, it is wrong in some corner that is named here."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array


@kernel
def reshape(x: Array, shape: Array) -> Array:
    """A 0 copies the size of the same axis of `x`, counted from the right. For an empty `x` it means 0."""
    sizes = shape.tolist()
    if 0 in sizes and x.size:
        inherited = ((1,) * len(sizes) + x.shape)[-len(sizes) :]
        sizes = [size or other for size, other in zip(sizes, inherited, strict=True)]
    return x.reshape(sizes)


@kernel
def reshape_like(
    x: Array, ref_tensors: Sequence[Array], begins: Sequence[Array], ends: Sequence[Array], end_masks: Sequence[Array]
) -> Array:
    parts = zip(ref_tensors, begins, ends, end_masks, strict=True)
    return x.reshape(
        [size for ref, begin, end, is_open in parts for size in ref.shape[begin : None if is_open else end]]
    )


@kernel
def flatten2d(x: Array, axis: Array) -> Array:
    """Value inference fails on axis 0."""
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@kernel
def squeeze(x: Array, axes: Array | None = None) -> Array:
    """Axes of another size than 1 stay. Value inference refuses them, and gets the rank of a scalar wrong."""
    return x.squeeze(None if axes is None else tuple(axis for axis in axes.tolist() if x.shape[axis] == 1))


@kernel
def concat(values: Sequence[Array], axis: Array, interleave: Array) -> Array:
    """Value inference ignores `interleave`."""
    parts = [np.atleast_1d(value) for value in values]
    if not interleave:
        return np.concatenate(parts, int(axis))
    at = int(axis) % parts[0].ndim
    shape = parts[0].shape
    return np.stack(parts, at + 1).reshape(*shape[:at], shape[at] * len(parts), *shape[at + 1 :])


@kernel
def range_1d(start: Array, end: Array, step: Array) -> Array:
    """Value inference gives up on a long range."""
    return np.asarray(np.arange(start.item(), end.item(), step.item()))


@kernel
def band_part(x: Array, lower: Array, upper: Array) -> Array:
    """Value inference multiplies by 0, which turns the infinities of a mask into NaN."""
    below = np.subtract.outer(np.arange(x.shape[-2]), np.arange(x.shape[-1]))
    return np.where(((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper)), x, np.zeros_like(x))


@kernel
def reverse_sequence(x: Array, lengths: Array, seq_axis: Array, batch_axis: Array) -> Array:
    result = x.copy()
    for item, length in zip(np.moveaxis(result, (int(batch_axis), int(seq_axis)), (0, 1)), lengths, strict=True):
        item[:length] = item[:length][::-1]
    return result


@kernel
def sliding_windows(x: Array, axis: Array, size: Array, stride: Array) -> Array:
    at = int(axis) % x.ndim
    windows = np.moveaxis(sliding_window_view(x, int(size), at), -1, at + 1)
    return windows[(*[slice(None)] * at, slice(None, None, int(stride)))]


@kernel
def crop(x: Array, crop_height: Array, crop_width: Array) -> Array:
    (top, bottom), (left, right) = crop_height, crop_width
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


@kernel
def pixel_shuffle(x: Array, upscale_factor: Array) -> Array:
    (n, _, h, w), f = x.shape, int(upscale_factor)
    return x.reshape(n, -1, f, f, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, h * f, w * f)


@kernel
def pixel_unshuffle(x: Array, downscale_factor: Array) -> Array:
    (n, c, h, w), f = x.shape, int(downscale_factor)
    return x.reshape(n, c, h // f, f, w // f, f).transpose(0, 1, 3, 5, 2, 4).reshape(n, -1, h // f, w // f)


@kernel
def depth_to_space(x: Array, block_size: Array) -> Array:
    (n, _, h, w), f = x.shape, int(block_size)
    return x.reshape(n, f, f, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, -1, h * f, w * f)


@kernel
def space_to_depth(x: Array, block_size: Array) -> Array:
    (n, c, h, w), f = x.shape, int(block_size)
    return x.reshape(n, c, h // f, f, w // f, f).transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // f, w // f)
