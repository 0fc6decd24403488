"""Convolutions and pools, over any number of spatial axes. `x` is [batch, channels, *space]."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array

Sizes = Sequence[int]
Padding = list[tuple[int, int]]
"""Before and after each spatial axis."""


def spans(kernel_sizes: Sizes, dilations: Sizes) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel_sizes, dilations, strict=True)]


def padding(pad_type: str, pad: Array, space: Sizes, span: Sizes, strides: Sizes) -> Padding:
    if pad_type == "custom":
        return [(before, after) for before, after in pad.reshape(-1, 2).tolist()]
    if pad_type == "valid":
        return [(0, 0)] * len(space)
    totals = [max(0, (n - 1) // s * s + k - n) for n, k, s in zip(space, span, strides, strict=True)]
    halves = [(total // 2, total - total // 2) for total in totals]
    return [(more, less) for less, more in halves] if pad_type == "same_lower" else halves


def padded(x: Array, pads: Padding, value: float = 0) -> Array:
    """np.pad takes longer than a small convolution."""
    if not any(map(any, pads)):
        return x
    axes = list(zip(x.shape[2:], pads, strict=True))
    result = np.full((*x.shape[:2], *(before + n + after for n, (before, after) in axes)), value, x.dtype)
    result[:, :, *(slice(before, before + n) for n, (before, _) in axes)] = x
    return result


def windows(x: Array, kernel_sizes: Sizes, strides: Sizes, dilations: Sizes) -> Array:
    """A view of shape [batch, channels, *kernel, *positions]."""
    span = spans(kernel_sizes, dilations)
    counts = [(n - k) // s + 1 for n, k, s in zip(x.shape[2:], span, strides, strict=True)]
    if min(counts) < 1:
        raise ValueError(f"a window of {span} does not fit an input of {list(x.shape[2:])}")
    steps = [step * factor for step, factor in zip(x.strides[2:] * 2, (*dilations, *strides), strict=True)]
    return as_strided(x, (*x.shape[:2], *kernel_sizes, *counts), (*x.strides[:2], *steps))


def with_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias.reshape(-1, *[1] * (x.ndim - 2))


@kernel
def conv(
    x: Array,
    weight: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    dilations: Array,
    groups: Array,
    bias: Array | None = None,
) -> Array:
    sizes, hops, gaps = weight.shape[2:], strides.tolist(), dilations.tolist()
    pads = padding(pad_type, pad, x.shape[2:], spans(sizes, gaps), hops)
    patches = windows(padded(x, pads), sizes, hops, gaps)
    space = patches.shape[x.ndim :]
    filters = weight.reshape(int(groups), -1, prod(weight.shape[1:]))
    columns = np.ascontiguousarray(patches).reshape(len(x), int(groups), filters.shape[2], prod(space))
    return with_bias((filters @ columns).reshape(len(x), len(weight), *space), bias)


@kernel
def conv_transpose(
    x: Array,
    weight: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    dilations: Array,
    groups: Array,
    bias: Array | None = None,
    output_shape: Array | None = None,
) -> Array:
    """Each position of `x` adds a scaled filter to the result, and the padding is then cut off."""
    sizes, space, hops = weight.shape[2:], x.shape[2:], strides.tolist()
    span = spans(sizes, dilations.tolist())
    filters = weight.reshape(int(groups), -1, prod(weight.shape[1:])).swapaxes(1, 2)
    patches = (filters @ x.reshape(len(x), int(groups), -1, prod(space))).reshape(len(x), -1, *sizes, *space)
    whole = [(n - 1) * s + k for n, s, k in zip(space, hops, span, strict=True)]
    result = np.zeros((*patches.shape[:2], *whole), x.dtype)
    targets = windows(result, sizes, hops, dilations.tolist())
    for tap in np.ndindex(*sizes):
        targets[:, :, *tap] += patches[:, :, *tap]

    same = [n * s for n, s in zip(space, hops, strict=True)]
    wanted = same if output_shape is None else output_shape[2:].tolist()
    pads = padding(pad_type, pad, wanted, span, hops)
    if output_shape is None and pad_type != "same":
        wanted = [n - before - after for n, (before, after) in zip(whole, pads, strict=True)]
    kept = [slice(before, before + n) for n, (before, _) in zip(wanted, pads, strict=True)]
    result = padded(result, [(0, max(0, part.stop - n)) for part, n in zip(kept, whole, strict=True)])
    return with_bias(result[:, :, *kept], bias)


def pool(
    x: Array,
    reduce: np.ufunc,
    padding_value: float,
    kernel_sizes: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    ceil_mode: Array,
) -> Array:
    sizes, hops = kernel_sizes.tolist(), strides.tolist()
    pads = padding(pad_type, pad, x.shape[2:], sizes, hops)
    source = padded(x, pads, padding_value)
    if ceil_mode:
        extra = [(0, overhang(*axis)) for axis in zip(x.shape[2:], sizes, hops, pads, strict=True)]
        source = padded(source, extra, -np.inf if reduce is np.maximum else 0)
    return np.asarray(reduce.reduce(windows(source, sizes, hops, [1] * len(sizes)), tuple(range(2, x.ndim))))


def overhang(size: int, window: int, stride: int, pads: tuple[int, int]) -> int:
    """How far the last window of `ceil_mode` reaches past the padding. It is dropped if it starts in there."""
    total = size + sum(pads)
    start = -((window - total) // stride) * stride
    return 0 if any(pads) and start >= size + pads[0] else start + window - total


@kernel
def max_pool(x: Array, pad_type: str, **window: Array) -> Array:
    return pool(x, np.maximum, -np.inf, pad_type=pad_type, **window)


@kernel
def avg_pool(x: Array, pad_type: str, exclude_padding_from_average: Array, **window: Array) -> Array:
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    counts = pool(ones, np.add, 0 if exclude_padding_from_average else 1, pad_type=pad_type, **window)
    return np.asarray(pool(x, np.add, 0, pad_type=pad_type, **window) / counts)


@kernel
def l2_pool(x: Array, pad_type: str, **window: Array) -> Array:
    return np.asarray(np.sqrt(pool(x * x, np.add, 0, pad_type=pad_type, **window)))
