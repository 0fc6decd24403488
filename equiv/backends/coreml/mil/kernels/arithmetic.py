"""Activations, norms, sums and changes of type."""

from math import pi, sqrt

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array


def along(axis: int | Array | None, values: Array, x: Array) -> Array:
    """One value for each position of an axis of `x`, shaped to broadcast. Without an axis, one for all."""
    return values if axis is None else values.reshape(-1, *[1] * (x.ndim - 1 - int(axis) % x.ndim))


def scale_channels(x: Array, gamma: Array | None, beta: Array | None) -> Array:
    x = x if gamma is None else x * along(1, gamma, x)
    return x if beta is None else x + along(1, beta, x)


@kernel
def cast(x: Array, dtype: str) -> Array:
    """Rounding the result to its declared type does the work."""
    return x


@kernel
def read_state(input: Array) -> Array:
    return input


@kernel
def select(cond: Array, a: Array, b: Array) -> Array:
    return np.where(cond, a, b)


@kernel
def erf(x: Array) -> Array:
    """numpy has none, and value inference calls Python for each element."""
    return torch.erf(torch.from_numpy(np.array(x))).numpy()


@kernel
def gelu(x: Array, mode: str) -> Array:
    if mode == "TANH_APPROXIMATION":
        return np.asarray(0.5 * x * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x))))
    if mode == "SIGMOID_APPROXIMATION":
        return np.asarray(x / (1 + np.exp(-1.702 * x)))
    return np.asarray(0.5 * x * (1 + erf(x / sqrt(2))))


@kernel
def silu(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-x)))


@kernel
def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    """Value inference overflows where the result does not."""
    return np.asarray(along(1, alpha, x) * np.logaddexp(0, x * along(1, beta, x)))


@kernel
def thresholded_relu(x: Array, alpha: Array) -> Array:
    """Value inference writes into `x`."""
    return np.where(x < alpha, 0, x)


@kernel
def cumsum(x: Array, axis: Array, exclusive: Array, reverse: Array) -> Array:
    """Value inference fails on `exclusive`."""
    rows = np.moveaxis(x, int(axis), 0)[:: -1 if reverse else 1]
    sums = np.cumsum(rows, 0, np.float64 if x.dtype.kind == "f" else None)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, int(axis))


@kernel
def reduce_log_sum_exp(x: Array, keep_dims: Array, axes: Array | None = None) -> Array:
    """Value inference gives NaN where all terms are minus infinity, as in a masked row."""
    axis = None if axes is None else tuple(axes)
    return np.asarray(np.logaddexp.reduce(x, axis, np.float64, keepdims=bool(keep_dims)))


@kernel
def batch_norm(
    x: Array, mean: Array, variance: Array, epsilon: Array, gamma: Array | None = None, beta: Array | None = None
) -> Array:
    return scale_channels((x - along(1, mean, x)) / along(1, np.sqrt(variance + epsilon), x), gamma, beta)


@kernel
def instance_norm(x: Array, epsilon: Array, gamma: Array | None = None, beta: Array | None = None) -> Array:
    axes = tuple(range(2, x.ndim))
    normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return scale_channels(normal, gamma, beta)


@kernel
def local_response_norm(x: Array, size: Array, alpha: Array, beta: Array, k: Array) -> Array:
    width = int(size)
    squares = np.pad(x * x, [(0, 0), (width // 2, (width - 1) // 2), *[(0, 0)] * (x.ndim - 2)])
    return np.asarray(x / (k + alpha / width * sliding_window_view(squares, width, 1).sum(-1)) ** beta)


@kernel
def quantize(
    input: Array, scale: Array, output_dtype: str, zero_point: Array | None = None, axis: Array | None = None
) -> Array:
    levels = np.round(input / along(axis, scale, input))
    if zero_point is not None:
        levels = levels + along(axis, zero_point, input)
    limits = np.iinfo(output_dtype)
    return np.asarray(np.clip(levels, limits.min, limits.max))


@kernel
def dequantize(input: Array, scale: Array, zero_point: Array | None = None, axis: Array | None = None) -> Array:
    levels = input.astype(np.float32)
    if zero_point is not None:
        levels = levels - along(axis, zero_point, input)
    return np.asarray(levels * along(axis, scale, input))
