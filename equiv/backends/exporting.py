"""What the converters that start from `torch.export` share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from equiv.backends.contract import Program
from equiv.records.errors import CaseError, EquivError
from equiv.records.tensors import Port, Signature
from equiv.torch_internals import small_sizes_stay_dynamic
from equiv.usercode import describe

T = TypeVar("T")


def export(program: Program, dtype: torch.dtype | None) -> torch.export.ExportedProgram:
    refuse_torchscript(program)
    module, example = program.module, program.tensors()
    if dtype not in (None, torch.float32):
        module = program.rebuild().to(dtype)
        example = tuple(x.to(dtype) if x.is_floating_point() else x for x in example)
    shapes = torch.export.ShapesCollection()
    for tensor, port in zip(example, program.signature.inputs, strict=True):
        shapes[tensor] = dynamic_axes(port)
    with small_sizes_stay_dynamic():
        return torch.export.export(module, example, dynamic_shapes=shapes.dynamic_shapes(module, example))


def dynamic_axes(port: Port) -> dict[int, Any]:
    """One input's entry in `dynamic_shapes`."""
    return {axis: torch.export.Dim.DYNAMIC(max=bound) for axis, bound in _bounds(port).items()}


def dynamic_shapes_source(signature: Signature) -> str:
    """`dynamic_shapes` as Python source, for a bug script."""
    entries = [
        ", ".join(f"{axis}: torch.export.Dim.DYNAMIC(max={bound})" for axis, bound in _bounds(port).items())
        for port in signature.inputs
    ]
    return "[" + ", ".join(f"{{{entry}}}" for entry in entries) + "]" if any(entries) else "None"


def _bounds(port: Port) -> dict[int, int]:
    """Upper ones alone. No runtime enforces a lower bound, which the exporter would have to prove for every layer."""
    return {axis: max(greatest, 2) for axis, (_, greatest) in port.dynamic.items()}


def refuse_torchscript(program: Program) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in program.module.modules()):
        raise EquivError(
            "torch.export cannot read TorchScript. Give this backend a 'model' in Python, or an 'artifact'."
        )


def explaining_dynamic_axes(convert: Callable[[Program], T], program: Program, converter: str, hint: str = "") -> T:
    """Call `convert`. If it fails only because an axis is dynamic, say so, which a converter's own error seldom does.

    To find that out the model is converted with fixed shapes, and the result is thrown away.
    """
    try:
        return convert(program)
    except CaseError:
        raise
    except Exception as error:
        if not any(port.dynamic for port in program.signature.inputs) or not _converts_when_fixed(convert, program):
            raise
        lines = [
            f"{converter} cannot convert this model with a dynamic axis ({_listed(program.signature)}), "
            "though it can with fixed shapes.",
            f"Ship one size, and check it in a case whose steps all have that size. {hint}".strip(),
            describe(error),
        ]
        raise EquivError("\n".join(lines)) from None


def _converts_when_fixed(convert: Callable[[Program], object], program: Program) -> bool:
    inputs = tuple(replace(port, dynamic={}) for port in program.signature.inputs)
    outputs = tuple(replace(port, dynamic={}) for port in program.signature.outputs)
    try:
        convert(replace(program, signature=Signature(inputs, outputs), examples=program.examples[:1]))
    except Exception:
        return False
    return True


def _listed(signature: Signature) -> str:
    axes = [
        f"axis {axis} of '{port.name}', from {least} to {greatest}"
        for port in signature.inputs
        for axis, (least, greatest) in port.dynamic.items()
    ]
    return "; ".join(axes if len(axes) <= 3 else [*axes[:3], f"and {len(axes) - 3} more"])
