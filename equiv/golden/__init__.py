"""The store of goldens."""

from equiv.golden.places import golden_path, lock, unused
from equiv.golden.store import Golden, Header

__all__ = ["Golden", "Header", "golden_path", "lock", "unused"]
