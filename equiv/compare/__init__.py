"""Holding a backend's tensors against the reference's, with numpy alone."""

from equiv.compare.comparison import Comparison
from equiv.compare.patterns import matches, resolve
from equiv.compare.result import ComparisonResult

__all__ = ["Comparison", "ComparisonResult", "matches", "resolve"]
