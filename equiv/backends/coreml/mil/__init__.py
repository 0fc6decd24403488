"""An interpreter of ML programs. It checks what the converter wrote, and knows nothing of Apple's compiler."""

from equiv.backends.coreml.mil.interpreter import Interpreter
from equiv.backends.coreml.mil.operators import is_covered

__all__ = ["Interpreter", "is_covered"]
