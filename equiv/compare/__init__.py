"""Holding a backend's tensors against the reference's, with numpy alone."""

from equiv.compare.comparison import Comparison
from equiv.compare.patterns import matches, resolve

__all__ = ["Comparison", "matches", "resolve"]
