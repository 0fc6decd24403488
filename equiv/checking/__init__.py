"""One case on one backend, from `Case` to `Result`."""

from equiv.checking.api import check
from equiv.checking.checker import Checker

__all__ = ["Checker", "check"]
