"""The contract, the registry and one module for each backend."""

from equiv.backends.contract import Backend, Declared, Program, Session
from equiv.records.spec import Spec

__all__ = ["Backend", "Declared", "Program", "Session", "Spec"]
