"""Operators that coremltools cannot evaluate, or evaluates wrongly or too slowly.

Each follows the operator's definition in `coremltools.converters.mil.mil.ops.defs` and takes its inputs by their
names there. A kernel never changes its operands, returns several results as a tuple, and leaves rounding to its caller.
"""

from equiv.backends.coreml.mil.kernels import (  # noqa: F401
    arithmetic,
    indexing,
    layout,
    lists,
    recurrent,
    resizing,
    windows,
)
from equiv.backends.coreml.mil.kernels.registry import KERNELS

__all__ = ["KERNELS"]
