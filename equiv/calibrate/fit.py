"""From each element's spread over the probes to a floor of a few bytes."""

import math

import numpy as np

from equiv.compare.limits import Floor
from equiv.records.tensors import Array

LEVEL_STEP = 4
"""Levels lie at least this far apart. Elements that are closer share one, which evens out their luck."""
MOST_LEVELS = 12
OUTLIER = 24
MOST_OUTLIERS, MOST_JUMPS = 64, 4096
MASK_SIZE = 1e4
HUGE = 1e300
SAMPLE = 2048


def fit(expected: Array, spread: Array, unit: float, tiny: float) -> Floor:
    """`unit` and `tiny` are the relative and the absolute error of merely storing a number."""
    sizes = np.abs(expected.reshape(-1), dtype=np.float64)
    special = ~np.isfinite(sizes)
    sizes[special] = 0
    spread = np.minimum(np.maximum(spread.reshape(-1), sizes * (2 * unit) + tiny), HUGE)
    spread[special] = tiny
    top = float(spread.max())
    if top <= LEVEL_STEP * spread.min():
        return Floor(np.array([top * slack(sizes.size)]), sizes[:0], np.empty(0, np.int64), sizes[:0])
    indices = _exceptions(sizes, spread, unit)
    exceptions = spread[indices] * slack(1)
    spread[indices] = tiny
    sizes[indices] = 0
    return Floor(*_staircase(sizes, spread), indices, exceptions)


def slack(count: int) -> float:
    """The fewer elements a maximum was taken over, the more likely it is to be low by luck."""
    return 1.1 + 2.4 / math.sqrt(count)


def _exceptions(sizes: Array, spread: Array, unit: float) -> Array:
    """The elements that are far less certain than the rest, in absolute and in relative terms alike."""
    nonzero = np.flatnonzero(sizes)
    peers = nonzero[:: len(nonzero) // SAMPLE | 1]
    usual_size, usual_spread, usual_share = _medians(sizes[peers], spread[peers], spread[peers] / sizes[peers])
    jumps = spread > np.maximum(sizes, usual_size) * min(2**14 * unit, 0.45)
    if np.count_nonzero(jumps) > max(sizes.size // 2, 2) or not usual_size:
        jumps &= spread > OUTLIER * spread.min()
    outliers = jumps | (spread > OUTLIER * np.maximum(usual_spread, usual_share * sizes)) if usual_size else jumps
    indices = np.flatnonzero(outliers)
    most = min(max(MOST_OUTLIERS, np.count_nonzero(jumps)), MOST_JUMPS, max(sizes.size // 4, 2))
    if len(indices) > most:
        indices = np.sort(indices[np.argsort(-spread[indices], kind="stable")[:most]])
    return indices


def _medians(*rows: Array) -> list[float]:
    if not (count := len(rows[0])):
        return [0.0] * len(rows)
    return [float(median) for median in np.partition(rows, (count - 1) // 2)[:, (count - 1) // 2]]


def _staircase(sizes: Array, spread: Array) -> tuple[Array, Array]:
    """Levels and edges that cover every element's spread."""
    # Zeros count as the smallest of the others, since a ReLU's zero may be just as near its edge; masks excepted.
    smallest = sizes.min(initial=MASK_SIZE, where=sizes > 0)
    # On another machine an element may come out a little smaller, and it must still find its level.
    lowered = np.maximum(sizes - spread, smallest / 2 if smallest < MASK_SIZE else 1.0)
    octaves = np.frexp(lowered)[1]
    first = int(octaves.min())
    octaves -= first
    counts = np.bincount(octaves).cumsum().tolist()
    peaks = np.zeros(len(counts))
    np.maximum.at(peaks, octaves, spread)
    envelope = np.maximum.accumulate(peaks).tolist()
    step = max(LEVEL_STEP, (envelope[-1] / envelope[0]) ** (1 / (MOST_LEVELS - 1)))
    tops = [len(envelope) - 1]
    for octave in reversed(range(tops[0])):
        if envelope[octave] * step < envelope[tops[0]]:
            tops.insert(0, octave)
    members = [
        counts[top] - (counts[below] if below >= 0 else 0) for below, top in zip([-1, *tops], tops, strict=False)
    ]
    levels = [envelope[top] * slack(max(count, 1)) for top, count in zip(tops, members, strict=True)]
    return np.array(levels), np.array([2.0 ** (top + first) for top in tops[:-1]])
