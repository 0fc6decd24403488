"""Shapes that an ONNX file declares."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from equiv.case import Tensor
from equiv.case.fields import TIME
from equiv.records.errors import EquivError
from equiv.reference.onnx import open_file
from equiv.reference.parameters import sounds_like_state

SIDES = (64, 224)
"""To try for the height and width of a picture, where the file leaves them open."""


def declared_shapes(path: Path, parameters: Sequence[str]) -> dict[str, list[Tensor]]:
    """For each parameter that the file feeds, the tensors that it might take. They go by name, or all by position."""
    inputs = open_file(path).inputs
    if inputs.keys() <= set(parameters):
        names = list(inputs)
    elif len(inputs) <= len(parameters) and all(
        inputs.keys() & {name} <= {own} for name, own in zip(parameters, inputs, strict=False)
    ):
        names = list(parameters)
    else:  # The rest is likely to be state that the step takes in a list.
        inputs = {name: declared for name, declared in inputs.items() if name in parameters}
        names = list(inputs)
    if not names:
        raise EquivError(f"no input of {path.name} is named like an argument of the step: {', '.join(parameters)}")
    return {name: _tensors(name, *declared) for name, declared in zip(names, inputs.values(), strict=False)}


def _tensors(name: str, dtype: str, shape: Sequence[int | str | None]) -> list[Tensor]:
    """An open axis is taken for the batch if it comes first, and else for time."""
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int) or size < 0]
    long = [axis for axis in open_axes if axis and "batch" not in str(shape[axis]).lower()]
    fillings: Sequence[Mapping[int, int | str]]
    if sounds_like_state(name):
        fillings = [{}, dict.fromkeys(long, 0)]
    elif len(long) > 1:
        fillings = [dict.fromkeys(long, side) for side in SIDES]
    else:
        fillings = [*({axis: TIME} for axis in long), {}]
    sizes = [
        [filled.get(axis, 1) if axis in open_axes else size for axis, size in enumerate(shape)] for filled in fillings
    ]
    kind = {} if dtype == "float32" else {"dtype": dtype}
    return list(dict.fromkeys(Tensor.model_validate({"shape": each, **kind}) for each in sizes))
