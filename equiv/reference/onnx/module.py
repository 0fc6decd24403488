"""An ONNX file as a module, so that it is called, streamed and calibrated like any other model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from equiv.case.requirements import missing_for_onnx
from equiv.case.stream.files import convert
from equiv.records.errors import EquivError
from equiv.records.tensors import Array
from equiv.reference.arrays import unwatched_tensor
from equiv.reference.parameters import Parameters

if TYPE_CHECKING:
    from equiv.reference.onnx.file import OnnxFile
    from equiv.reference.onnx.nodes import Watcher


def open_file(path: Path) -> "OnnxFile":
    if missing := missing_for_onnx():
        raise EquivError(missing)
    from equiv.reference.onnx.file import OnnxFile

    return OnnxFile(path)


class OnnxModule(nn.Module):
    """Takes the file's inputs in order, and returns a dict of its outputs.

    ONNX Runtime computes them from the file as it stands, with no optimisation. For calibration it goes node by node.
    """

    def __init__(self, path: Path, for_calibration: bool = False) -> None:
        super().__init__()
        self.file = open_file(path)
        from equiv.reference.onnx.nodes import NodeByNode

        self.step_parameters = Parameters(positional=tuple(self.file.inputs), required=tuple(self.file.inputs))
        self._evaluator: OnnxFile | NodeByNode = self.file
        if for_calibration:
            self._evaluator = NodeByNode(self.file.read())
            # They share their memory with the evaluator, so calibration can round them.
            self.weights = nn.ParameterList(map(torch.from_numpy, self._evaluator.weights))
        else:
            self.register_buffer("digest", torch.tensor(list(self.file.digest()), dtype=torch.uint8))

    @property
    def inputs(self) -> list[str]:
        return list(self.file.inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self.file.outputs)

    def write_onnx(self, path: Path) -> None:
        self.file.copy_to(path)

    def watch_nodes(self, watcher: "Watcher") -> None:
        """From now on, go node by node and pass each one's results through this."""
        from equiv.reference.onnx.nodes import NodeByNode

        self._evaluator = NodeByNode(self.file.read(), watcher)

    def forward(self, *arguments: Any) -> dict[str, torch.Tensor]:
        feed = {name: self.typed(name, value) for name, value in zip(self.file.inputs, arguments, strict=True)}
        return {name: unwatched_tensor(values) for name, values in self._evaluator.run(feed).items()}

    def typed(self, name: str, value: Any) -> Array:
        """A tensor or a Python constant, as the file takes it."""
        dtype, shape = self.file.inputs[name]
        if not isinstance(value, torch.Tensor | np.ndarray | bool | int | float):
            raise EquivError(f"the ONNX file needs a tensor for '{name}', not {value!r:.40}; give it a 'shape'")
        values = np.asarray(value) if isinstance(value, torch.Tensor | np.ndarray) else np.full([1] * len(shape), value)
        return convert(values, dtype, f"the ONNX file takes '{name}' in that type")
