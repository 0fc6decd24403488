"""A fixed sample of a tensor's elements. Goldens store values for it, so it is part of their format."""

from functools import lru_cache

import numpy as np

from equiv.records.tensors import Array

SAMPLE = 1024
_GOLDEN_RATIO = 2_654_435_769
"""As a fraction of 2**32. Its multiples spread evenly over a range of any length."""


@lru_cache(maxsize=64)
def sample_positions(size: int) -> Array:
    """Up to `SAMPLE` ascending positions in a flattened tensor, which visit every row and column alike."""
    if size <= SAMPLE:
        return np.arange(size)
    fractions = np.arange(SAMPLE, dtype=np.int64) * _GOLDEN_RATIO % 2**32
    return np.sort(fractions * size >> 32)


def sample_of(tensor: Array) -> Array:
    if tensor.size <= SAMPLE:
        return tensor.reshape(-1)
    flat = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat
    return flat[sample_positions(tensor.size)]
