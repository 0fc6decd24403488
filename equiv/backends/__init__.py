"""The contract, the registry and one module for each backend."""

from equiv.backends.contract import Backend, PortableSession, Program
from equiv.records.spec import Spec
from equiv.sessions import Declared, Execution, Session

__all__ = ["Backend", "Declared", "Execution", "PortableSession", "Program", "Session", "Spec"]
