"""What a mask value is: a very low number that stands for "never" in attention and logits.

A mask says nothing of a tensor's scale, so it must not count as signal.
"""

import math

import numpy as np

from equiv.records.tensors import Array

MASK = -1e9
"""Values at or below this are always masks."""
SMALL_MASK = -1e4
"""The mask of models written with float16 in mind. An ordinary value can be as low."""
GAP = 10
"""A small mask is one only if every ordinary value is this many times smaller."""


def mask_level(tensor: Array) -> float:
    """The value at or below which this tensor's elements are masks; minus infinity if it has none."""
    # A mask is added to a score, and rounded, so it may come out somewhat higher.
    level = 0.9 * SMALL_MASK
    if not tensor.size or tensor.min() > level:
        return -math.inf
    ordinary = np.isfinite(tensor) & (tensor > level)
    greatest = np.abs(tensor).max(initial=0, where=ordinary)
    return level if greatest * GAP <= -SMALL_MASK and ordinary.any() else MASK


def is_mask(tensor: Array) -> Array:
    return np.asarray(tensor <= np.float64(mask_level(tensor)))
