"""What a backend is given to convert. pytest's own process imports this, so PyTorch is imported only where it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from equiv.records.errors import EquivError
from equiv.records.tensors import Arrays, Port, Signature

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Program:
    """A model to convert."""

    module: "torch.nn.Module"
    """Takes the signature's inputs by position and returns a flat tuple of its outputs. It is not to be changed."""
    signature: Signature
    """Its names are distinct ASCII identifiers."""
    examples: tuple[Arrays, ...]
    """The export example and, if any axis is dynamic, a second one of other sizes."""
    rebuild: "Callable[[], torch.nn.Module]"
    """Builds the module again, in any process. It can be pickled."""
    write_onnx: Callable[[Path], None] | None = None
    """If the model is an ONNX file, copies it to a path. That is then what to convert, and not `module`."""

    def tensors(self, example: int = 0) -> "tuple[torch.Tensor, ...]":
        """Fresh arguments for the module, which an exporter is free to change in place."""
        import torch

        return tuple(torch.from_numpy(self.examples[example][port.name].copy()) for port in self.signature.inputs)

    def trace(self) -> "torch.jit.ScriptModule":
        from equiv.reference.torch_internals import torchscript

        return torchscript("trace")(self.module, self.tensors(), check_trace=False)  # type: ignore[no-any-return]

    def export(self, dtype: "torch.dtype | None" = None, kept: Sequence[str] = ()) -> "torch.export.ExportedProgram":
        """The module through `torch.export`, each dynamic axis bounded by the greatest size that the case shows.

        With a 16-bit `dtype`, it is a copy whose weights and float inputs have that type, but for the `kept` modules.
        """
        import torch

        from equiv.backends.halving import halving, narrow_weights

        refuse_torchscript(self)
        if dtype is None or dtype == torch.float32:
            return self._exported(self.module, self.tensors())
        narrow_weights(module := self.rebuild(), dtype, kept)
        with halving(module, dtype, kept) as cast:
            return self._exported(module, tuple(map(cast, self.tensors())))

    def _exported(
        self, module: "torch.nn.Module", example: "tuple[torch.Tensor, ...]"
    ) -> "torch.export.ExportedProgram":
        import torch

        from equiv.reference.torch_internals import small_sizes_stay_dynamic

        shapes = torch.export.ShapesCollection()
        for tensor, port in zip(example, self.signature.inputs, strict=True):
            shapes[tensor] = dynamic_axes(port)
        with small_sizes_stay_dynamic():
            return torch.export.export(module, example, dynamic_shapes=shapes.dynamic_shapes(module, example))


def dynamic_axes(port: Port) -> dict[int, Any]:
    """One input's entry in `dynamic_shapes`."""
    import torch

    return {axis: torch.export.Dim.DYNAMIC(max=bound) for axis, bound in upper_bounds(port).items()}


def upper_bounds(port: Port) -> dict[int, int]:
    """No runtime enforces a lower bound, which the exporter would have to prove for every layer."""
    return {axis: max(greatest, 2) for axis, (_, greatest) in port.dynamic.items()}


def refuse_torchscript(program: Program, fix: str = "Give this backend a 'model' in Python, or an 'artifact'") -> None:
    import torch

    if any(isinstance(module, torch.jit.ScriptModule) for module in program.module.modules()):
        raise EquivError(f"torch.export cannot read TorchScript. {fix}.")
