"""Polygraphy's comparison, on arrays that are already computed."""

from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER

G_LOGGER.module_severity = G_LOGGER.ERROR


def polygraphy_agrees(expected, actual):
    sides = [IterationResult({str(n): array for n, array in enumerate(side)}) for side in (expected, actual)]
    return all(CompareFunc.simple(atol=1e-4)(*sides).values())
