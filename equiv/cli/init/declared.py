"""Shapes that an ONNX file declares."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from equiv.case import Tensor
from equiv.case.fields import TIME
from equiv.reference.onnx import open_file
from equiv.reference.parameters import sounds_like_state

SIDES = (64, 224)
"""To try for the height and width of a picture, where the file leaves them open."""


def declared_shapes(path: Path, parameters: Sequence[str]) -> dict[str, list[Tensor]]:
    """For each parameter that the file feeds, the tensors that it might take. They go by name, else in order."""
    inputs = open_file(path).inputs
    paired = {name: declared for name, declared in inputs.items() if name in parameters}
    others = [declared for name, declared in inputs.items() if name not in parameters]
    free = [name for name in parameters if name not in inputs]
    if len(others) > len(free):  # The file spells out state that the step takes in one argument.
        free = list(takewhile(lambda name: not sounds_like_state(name), free))
    paired |= zip(free, others, strict=False)
    return {name: _tensors(name, *declared) for name, declared in paired.items()}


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
