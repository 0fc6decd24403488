"""Where a variable of the program keeps its value."""

from typing import Any

import numpy as np
from coremltools.converters.mil.mil import types


class Slot:
    """Has as much of coremltools' `Var` as value inference reads, so an operator can be bound to it once."""

    __slots__ = ("dtype", "is_constant", "numpy_type", "val")

    def __init__(self, var: Any) -> None:
        self.val: Any = None
        self.is_constant = False
        self.dtype = None if types.is_list(var.sym_type) else var.dtype
        self.numpy_type = None if self.dtype in (None, types.str) else types.nptype_from_builtin(self.dtype)

    def store(self, value: Any) -> None:
        """Round to the declared type. float16 is then held as float32, in which the next operator computes.

        Rank 0 becomes a numpy scalar, as value inference expects.
        """
        if self.numpy_type is np.float16:
            self.val = np.asarray(value, np.float16).astype(np.float32)[()]
        elif self.numpy_type is None:
            self.val = value
        else:
            self.val = np.asarray(value).astype(self.numpy_type, copy=False)[()]

    @property
    def sym_val(self) -> Any:
        return self.val

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.val.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)
