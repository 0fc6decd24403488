"""From how far the probes moved each element to a floor of a few bytes."""

import math

import numpy as np

from equiv.calibrate.noise import SINGLE, Format
from equiv.compare.limits import Floor
from equiv.compare.measure import MASK, SMALL_MASK
from equiv.records.tensors import Array

LEVEL_STEP = 4
"""Levels lie at least this far apart. Elements that are closer share one, which evens out their luck."""
MOST_LEVELS = 12
OUTLIER = 24
"""An element that moves this many times as far as its peers is listed on its own."""
MOST_OUTLIERS, MOST_JUMPS = 32, 4096
LEAST_SLACK, MOST_SLACK = 1.1, 3.5
UNBOUNDED = 1e300
SAMPLE = 1024


def fit(expected: Array, probes: list[Array], stored_as: Format) -> Floor:
    flat = expected.reshape(-1)
    spread, least_slack = _spread(flat, [probe.reshape(-1) for probe in probes])
    sizes = np.abs(flat, dtype=np.float64)
    special = ~np.isfinite(sizes)
    sizes[special] = spread[special] = 0
    # However still the probes held it, a number may be stored with another last bit, or flushed to zero.
    np.maximum(spread, (sizes + stored_as.tiny) * (2 * stored_as.unit) + 4 * SINGLE.tiny, out=spread)
    if (peak := float(spread.max())) <= LEVEL_STEP * spread.min():
        return Floor(np.array([_level(spread, peak, least_slack)]))
    indices = _exceptions(flat, sizes, spread, stored_as.unit)
    exceptions = spread[indices] * MOST_SLACK
    if len(indices):
        sizes, spread = np.delete(sizes, indices), np.delete(spread, indices)
    return Floor(*_staircase(sizes, spread, least_slack), indices, exceptions)


def _spread(expected: Array, probes: list[Array]) -> tuple[Array, float]:
    """Each element's greatest move, and the slack that is due because all elements may have moved as one."""
    spread = np.full(expected.shape, np.nan)
    samples = []
    for probe in probes:
        moves = np.abs(np.subtract(probe, expected, dtype=np.float64))
        moves[moves == np.inf] = np.nan  # A probe that left a function's domain says nothing of valid results.
        np.fmax(spread, moves, out=spread)
        samples.append(_sample(moves).copy())
    # If one error drives every element, whole probes come out strong or weak; independent errors average out.
    strengths = np.fmax(np.array(samples) / _sample(spread), 0).sum(1).tolist()
    mean = sum(strengths) / len(strengths)
    variation = math.dist(strengths, [mean] * len(strengths)) / math.sqrt(len(strengths)) / mean if mean else 0
    return np.fmin(spread, UNBOUNDED), min(LEAST_SLACK + 3 * variation, MOST_SLACK)


def _sample(values: Array) -> Array:
    return values[:: len(values) // SAMPLE | 1]


def _level(spread: Array, peak: float, least_slack: float) -> float:
    """The fewer elements come near a maximum, the more likely it is to be low by luck."""
    rivals = max(int(np.count_nonzero(spread > peak / 2)), 1)
    return peak * max(LEAST_SLACK + (MOST_SLACK - LEAST_SLACK) / math.sqrt(rivals), least_slack)


def _exceptions(expected: Array, sizes: Array, spread: Array, unit: float) -> Array:
    """The elements that are far less certain than the rest, in absolute and in relative terms alike."""
    peers = _sample(np.flatnonzero((sizes > 0) & (expected > MASK)))
    size, move, share = _medians(sizes[peers], spread[peers], spread[peers] / sizes[peers])
    jumps = (spread > np.maximum(sizes, size) * min(2**14 * unit, 0.45)) & (spread > OUTLIER * spread.min())
    outliers = jumps | (spread > OUTLIER * np.maximum(move, share * sizes))
    indices = np.flatnonzero(outliers)
    most = min(max(MOST_OUTLIERS, int(np.count_nonzero(jumps))), MOST_JUMPS, max(sizes.size // 4, 2), sizes.size - 1)
    if len(indices) <= most:
        return indices
    if 2 * np.count_nonzero(jumps) > 3 * most:  # Too many to list: the levels have to cover them anyway.
        return indices[:0]
    return np.sort(indices[np.argsort(-spread[indices], kind="stable")[:most]])


def _medians(*rows: Array) -> list[float]:
    if not (count := len(rows[0])):
        return [0.0] * len(rows)
    return [float(median) for median in np.partition(rows, (count - 1) // 2)[:, (count - 1) // 2]]


def _staircase(sizes: Array, spread: Array, least_slack: float) -> tuple[Array, Array]:
    """Levels and edges that cover every element's spread."""
    # A ReLU's zero may be as near its edge as the smallest other element, unless that is a mask and no neighbour.
    smallest = sizes.min(initial=-SMALL_MASK, where=sizes > 0)
    # On another machine an element may come out a little smaller, and it must still find its level.
    octaves = np.frexp(np.maximum(sizes - spread, smallest * 0.999 if smallest < -SMALL_MASK else 1.0))[1]
    first = int(octaves.min())
    octaves -= first
    peaks = np.zeros(octaves.max() + 1)
    np.maximum.at(peaks, octaves, spread)
    envelope = np.maximum.accumulate(peaks).tolist()
    step = max(LEVEL_STEP, envelope[-1] ** (1 / (MOST_LEVELS - 1)) / envelope[0] ** (1 / (MOST_LEVELS - 1)))
    tops = [len(envelope) - 1]
    for octave in reversed(range(tops[0])):
        if envelope[octave] * step < envelope[tops[0]]:
            tops.insert(0, octave)
    levels = [_level(spread[octaves <= top], envelope[top], least_slack) for top in tops]
    return np.array(levels), np.array([2.0 ** (top + first) for top in tops[:-1]])
