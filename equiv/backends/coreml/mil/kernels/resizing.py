"""Resizing and resampling of the last axes."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array


def grid(old: int, new: int, mode: str) -> Array:
    """Where each new position lies among the old ones."""
    i = np.arange(new)
    match mode:
        case "ALIGN_CORNERS" if new == 1:
            points = i + (old - 1) / 2
        case "ALIGN_CORNERS" | "STRICT_ALIGN_CORNERS":
            points = i * (old - 1) / max(1, new - 1)
        case "OFFSET_CORNERS":
            points = (i + 0.5) * max(1, old - 1) / new
        case "UNALIGN_CORNERS":
            points = (i + 0.5) * old / new - 0.5
        case _:
            points = i * old / new
    return np.asarray(np.clip(points, 0, old - 1))


def linear(x: Array, sizes: Sequence[int], mode: str) -> Array:
    for axis, size in enumerate(sizes, -len(sizes)):
        points = grid(x.shape[axis], size, mode)
        below, above = np.take(x, np.floor(points).astype(int), axis), np.take(x, np.ceil(points).astype(int), axis)
        share = (points % 1).reshape(-1, *[1] * (-1 - axis))
        x = below * (1 - share) + above * share
    return x


def nearest(x: Array, sizes: Sequence[int], mode: str = "DEFAULT", shift: float = 0) -> Array:
    """Takes the position below each point or, with a shift of a half, the closest."""
    for axis, size in enumerate(sizes, -len(sizes)):
        x = np.take(x, np.floor(grid(x.shape[axis], size, mode) + shift).astype(int), axis)
    return x


def scaled(x: Array, *factors: Array) -> list[int]:
    """The product is taken in the factor's own precision, as in the converter, which chose the factor to suit."""
    return [int(np.floor(size * factor)) for size, factor in zip(x.shape[-2:], factors, strict=True)]


@kernel
def upsample_nearest_neighbor(x: Array, scale_factor_height: Array, scale_factor_width: Array) -> Array:
    return nearest(x, scaled(x, scale_factor_height, scale_factor_width))


@kernel
def upsample_bilinear(
    x: Array,
    scale_factor_height: Array,
    scale_factor_width: Array,
    align_corners: Array,
    half_pixel_centers: Array | bool = True,
) -> Array:
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    return linear(x, scaled(x, scale_factor_height, scale_factor_width), mode)


@kernel
def resize_nearest_neighbor(x: Array, target_size_height: Array, target_size_width: Array) -> Array:
    return nearest(x, [int(target_size_height), int(target_size_width)])


@kernel
def resize_bilinear(x: Array, target_size_height: Array, target_size_width: Array, sampling_mode: str) -> Array:
    return linear(x, [int(target_size_height), int(target_size_width)], sampling_mode)


@kernel
def resize(x: Array, shape: Array, resized_dims: Array, interpolation_mode: str, sampling_mode: str) -> Array:
    sizes = [int(shape[axis]) or x.shape[axis] for axis in range(-int(resized_dims), 0)]
    return linear(x, sizes, sampling_mode) if interpolation_mode == "LINEAR" else nearest(x, sizes, sampling_mode, 0.5)


def pixels(coordinates: Array, size: int, mode: str, align_corners: Array) -> Array:
    if mode == "unnormalized":
        return coordinates
    share = (coordinates + 1) / 2 if mode == "normalized_minus_one_to_one" else coordinates
    return share * (size - 1) if align_corners else share * size - 0.5


def inside(index: Array, size: int, padding_mode: str) -> Array:
    """The pixel whose value the padding has at this index."""
    if padding_mode == "reflection":
        period = max(1, 2 * size - 2)
        return np.asarray(np.minimum(index % period, -index % period))
    if padding_mode == "symmetric":
        return np.asarray(np.minimum(index % (2 * size), (-1 - index) % (2 * size)))
    return np.clip(index, 0, size - 1)


def neighbours(points: Array, sampling_mode: str) -> list[tuple[Array, Array]]:
    """The indices to read, each with its weight."""
    if sampling_mode == "nearest":
        return [(np.floor(points + 0.5).astype(int), np.ones_like(points))]
    below = np.floor(points).astype(int)
    return [(below, 1 - (points - below)), (below + 1, points - below)]


@kernel
def resample(
    x: Array,
    coordinates: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: Array,
    coordinates_mode: str,
    align_corners: Array,
) -> Array:
    batch, channels, height, width = x.shape
    rows = neighbours(pixels(coordinates[..., 1], height, coordinates_mode, align_corners), sampling_mode)
    columns = neighbours(pixels(coordinates[..., 0], width, coordinates_mode, align_corners), sampling_mode)
    result = np.zeros((*coordinates.shape[:3], channels))
    for (row, row_weight), (column, column_weight) in product(rows, columns):
        i, j = inside(row, height, padding_mode), inside(column, width, padding_mode)
        values = x[np.arange(batch)[:, None, None], :, i, j]
        if padding_mode == "constant":
            values = np.where(((i == row) & (j == column))[..., None], values, padding_value)
        result += values * (row_weight * column_weight)[..., None]
    return np.moveaxis(result, -1, 1)
