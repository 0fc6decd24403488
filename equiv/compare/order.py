"""Tensors whose slices may come in any order, such as the results of an unsorted top k."""

import numpy as np

from equiv.compare.measure import real
from equiv.records.errors import CaseError
from equiv.records.tensors import Array

MOST_SEARCHED = 2**26
"""A failing tensor is searched for another order only if that takes at most so many subtractions."""


def check_axis(name: str, shape: tuple[int, ...], axis: int) -> None:
    if not -len(shape) <= axis < len(shape):
        raise CaseError(f"the tolerance of '{name}' has axis {axis}, but its shape is {list(shape)}; correct 'axis'")


def in_order_of(expected: Array, actual: Array, axis: int, valid: Array | None = None) -> Array:
    """`actual`, with its slices along `axis` moved to the places of the nearest expected ones.

    Axis 0 is taken for the batch, each item of which has its own order. Slices outside `valid` stay where they are.
    """
    axis %= expected.ndim
    result = actual.copy()
    valid = np.broadcast_to(True if valid is None else valid, expected.shape)
    tensors = (expected, actual, valid, result)
    items = [tensors] if axis == 0 else zip(*(np.moveaxis(x, axis, 1) for x in tensors), strict=True)
    for wanted, got, counts, moved in items:
        places = np.flatnonzero(counts.reshape(len(counts), -1).any(1))
        if len(places):
            rows = [real(x[places]).reshape(len(places), -1) for x in (wanted, got)]
            moved[places] = got[places[_pairing(*rows)]]
    return result


def permuted_axis(expected: Array, actual: Array, limit: float) -> int | None:
    """The axis along which `actual` has the expected slices in another order, to within `limit`, if there is one."""
    if not _is_close(np.sort(expected, None), np.sort(actual, None), limit) or _is_close(expected, actual, limit):
        return None
    for axis in reversed(range(expected.ndim)):
        searchable = expected.size * expected.shape[axis] <= MOST_SEARCHED
        if searchable and _is_close(expected, in_order_of(expected, actual, axis), limit):
            return axis
    return None


def _is_close(expected: Array, actual: Array, limit: float) -> bool:
    return bool(np.allclose(actual, expected, rtol=0, atol=limit, equal_nan=True))


def _pairing(expected: Array, actual: Array) -> Array:
    """For each expected row, the number of its actual one."""
    if expected.shape[1] == 1 or expected.dtype.kind != "f":
        pairing = np.empty(len(expected), np.int64)
        pairing[np.lexsort(expected.T)] = np.lexsort(actual.T)
        return pairing
    # Rounding can change how rows of floats sort, so each takes the nearest that is left.
    expected, actual = (np.nan_to_num(x.astype(np.float64), nan=1e149).clip(-1e150, 1e150) for x in (expected, actual))
    nearest = np.array([np.abs(actual - row).max(1).min() for row in expected])
    pairing, taken = np.empty(len(expected), np.int64), np.zeros(len(expected), bool)
    for number in np.argsort(nearest, kind="stable"):  # A wrong row must not take a right one's partner.
        distances = np.abs(actual - expected[number]).max(1)
        pairing[number] = np.where(taken, np.inf, distances).argmin()
        taken[pairing[number]] = True
    return pairing
