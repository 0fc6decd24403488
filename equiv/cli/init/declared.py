"""Shapes that an ONNX file declares."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from equiv.case import Tensor
from equiv.case.fields import TIME
from equiv.reference.onnx import open_file
from equiv.reference.parameters import sounds_like_state

SIDES = (64, 224)
"""To try for the height and width of a picture, where the file leaves them open."""


def declared_shapes(path: Path, parameters: Sequence[str]) -> dict[str, list[Tensor]]:
    """For each parameter that the file feeds, the tensors that it might take. They go by name, else in order."""
    file = open_file(path)
    tables = _table_lengths(file.read().graph)
    inputs = {name: (*declared, tables.get(name)) for name, declared in file.inputs.items()}
    paired = {name: declared for name, declared in inputs.items() if name in parameters}
    others = [declared for name, declared in inputs.items() if name not in parameters]
    free = [name for name in parameters if name not in inputs]
    if len(others) > len(free):  # The file spells out state that the step takes in one argument.
        free = list(takewhile(lambda name: not sounds_like_state(name), free))
    paired |= zip(free, others, strict=False)
    return {name: _tensors(name, *declared) for name, declared in paired.items()}


def _table_lengths(graph: Any) -> dict[str, int]:
    """For each tensor that indexes an embedding, the number of its rows."""
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if len(tensor.dims) == 2}
    return {
        node.input[1]: rows[node.input[0]] for node in graph.node if node.op_type == "Gather" and node.input[0] in rows
    }


def _tensors(name: str, dtype: str, shape: Sequence[int | str | None], rows: int | None) -> list[Tensor]:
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
    kind: dict[str, Any] = {} if dtype == "float32" else {"dtype": dtype}
    kind |= {"range": (0, rows)} if rows else {}
    return list(dict.fromkeys(Tensor.model_validate({"shape": each, **kind}) for each in sizes))
