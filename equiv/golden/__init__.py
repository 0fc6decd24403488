"""The store of goldens."""

from equiv.golden.places import golden_path, lock, unused
from equiv.golden.store import Golden, Header, NewerFormat

__all__ = ["Golden", "Header", "NewerFormat", "golden_path", "lock", "unused"]
