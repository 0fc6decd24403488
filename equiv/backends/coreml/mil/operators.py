"""What computes an operator: one of our kernels if there is one, or else coremltools' own value inference."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from coremltools.converters.mil.mil import Operation

from equiv.backends.coreml.mil.kernels import KERNELS
from equiv.backends.coreml.mil.slot import Slot

Operands = Mapping[str, Slot | tuple[Slot, ...]]

BUILT_IN = ("cond", "const", "coreml_update_state", "while_loop")
"""Run by the interpreter itself."""


def is_covered(operator: Any) -> bool:
    """Whether this class of operator can be run."""
    return (
        operator.__name__ in BUILT_IN
        or operator.__name__ in KERNELS
        or operator.__name__.startswith("constexpr_")
        or operator.value_inference is not Operation.value_inference
    )


def bind(op: Any, operands: Operands) -> Callable[[], Any]:
    """A function that computes the operator from whatever its operands hold at the time."""
    if kernel := KERNELS.get(op.op_type):
        return bind_kernel(kernel, operands)
    return bind_inference(op, operands)


def bind_kernel(kernel: Callable[..., Any], operands: Operands) -> Callable[[], Any]:
    constants = {name: slot.val for name, slot in operands.items() if isinstance(slot, Slot) and slot.is_constant}
    varying = [(name, operand) for name, operand in operands.items() if name not in constants]
    compute = partial(kernel, **constants)
    return lambda: compute(**{name: read(operand) for name, operand in varying})


def read(operand: Slot | tuple[Slot, ...]) -> Any:
    return operand.val if isinstance(operand, Slot) else [slot.val for slot in operand]


def bind_inference(op: Any, operands: Operands) -> Callable[[], Any]:
    """Value inference folds constants, so it runs a copy of the operator whose operands all look like constants."""
    bound = copy(op)
    vars(bound).update(operands, _input_vars=operands)
    if "keep_dims" in operands:
        # It goes straight to numpy, which refuses its own bool there.
        bound.keep_dims = copy(bound.keep_dims)
        bound.keep_dims.val = bool(bound.keep_dims.val)
    is_compressed = op.op_type.startswith("constexpr_")
    compute: Callable[[], Any] = bound.materialized_val_inference if is_compressed else bound.value_inference
    return compute
