"""Errors against limits, block by block, so that the work stays in the cache and memory stays flat."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from equiv.compare.limits import Limit
from equiv.records.tensors import Array

BLOCK = 2**16


class Worst(NamedTuple):
    """The element that is furthest off for its limit."""

    ratio: float = 0.0
    error: float = 0.0
    limit: float = 0.0
    max_error: float = 0.0
    """Of any element. It is infinite if a NaN or an infinity is unmatched."""


def real(tensor: Array) -> Array:
    """Complex numbers as pairs along a new last axis."""
    return np.stack([tensor.real, tensor.imag], -1) if tensor.dtype.kind == "c" else tensor


def blocks(expected: Array, actual: Array) -> Iterator[tuple[int, Array, Array]]:
    """Runs of both flattened tensors in one float type, each with its offset."""
    dtype = np.float32 if expected.itemsize <= 4 and actual.itemsize <= 4 else np.float64
    flat = [x.reshape(-1) if x.flags.c_contiguous or x.size <= BLOCK else x.flat for x in (expected, actual)]
    for start in range(0, expected.size, BLOCK):
        run = slice(start, start + BLOCK)
        yield start, flat[0][run].astype(dtype, copy=False), flat[1][run].astype(dtype, copy=False)


def errors_of(expected: Array, actual: Array, allow_nan: bool) -> Array:
    """Absolute errors: 0 where special values match, and infinite where they do not."""
    errors: Array = np.abs(np.subtract(actual, expected, dtype=np.float64))
    errors[np.isnan(errors)] = np.inf
    errors[expected == actual] = 0
    if allow_nan:
        errors[np.isnan(expected) & np.isnan(actual)] = 0
    return errors


def ratios_of(errors: Array, limits: Array) -> Array:
    ratios: Array = errors / limits
    ratios[errors == 0] = 0
    ratios[np.isinf(errors)] = np.inf
    return ratios


def find_worst(expected: Array, actual: Array, limit: Limit, allow_nan: bool) -> Worst:
    least = limit.least
    ratio, error, allowed, max_error = 0.0, 0.0, least, 0.0
    for start, wanted, got in blocks(expected, actual):
        errors = got - wanted
        np.abs(errors, out=errors)
        peak = errors.item(errors.argmax())
        if not math.isfinite(peak):
            errors = errors_of(wanted, got, allow_nan)
            peak = errors.item(errors.argmax())
        max_error = max(max_error, peak)
        if peak <= ratio * least or peak == 0:
            continue
        if limit.is_flat:
            ratio, error = peak / least if least else math.inf, peak
            continue
        if start and limit.covers(wanted, errors, ratio):
            continue
        limits = limit.of(wanted, start)
        ratios = errors / limits
        if math.isnan(ratios.item(at := ratios.argmax())):
            ratios = ratios_of(errors, limits)
            at = ratios.argmax()
        if ratios.item(at) > ratio:
            ratio, error, allowed = ratios.item(at), errors.item(at), limits.item(at)
    return Worst(ratio, error, allowed, max_error)


def all_ratios(expected: Array, actual: Array, limit: Limit, allow_nan: bool) -> Array:
    """Each element's error over its limit, flattened."""
    ratios = np.empty(expected.size, np.float64 if expected.size <= BLOCK else np.float32)
    for start, wanted, got in blocks(expected, actual):
        ratios[start : start + BLOCK] = ratios_of(errors_of(wanted, got, allow_nan), limit.of(wanted, start))
    return ratios


def unequal(expected: Array, actual: Array) -> Array:
    """Where integers or booleans differ, whatever type the backend returned them in."""
    differs = expected != actual
    if actual.dtype.kind == "f":  # The comparison above went through float64, which merges large integers.
        differs = differs | (expected != actual.astype(expected.dtype))
    return np.asarray(differs)
