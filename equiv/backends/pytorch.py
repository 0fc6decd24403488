"""PyTorch as a backend: for a variant, another precision, or a ready-made TorchScript or .pt2 file."""

from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from equiv.backends.contract import Backend, Declared, NoOptions, Program, Session
from equiv.records.errors import EquivError
from equiv.records.tensors import Arrays, Signature

if TYPE_CHECKING:
    import torch

RECIPE = "model.recipe"


class PyTorch(Backend[NoOptions]):
    runtime = "PyTorch"
    packages = ("torch",)
    install = "pip install torch"
    precisions = ("float32", "float16", "bfloat16")

    def convert(self, program: Program, directory: Path) -> Path:
        # Tracing would freeze branches that eager mode takes, so the model is built again where it runs.
        (directory / RECIPE).write_bytes(cloudpickle.dumps(program.rebuild))
        return directory / RECIPE

    def conversion_key(self) -> object:
        return None

    def load(self, artifact: Path, signature: Signature) -> Session:
        import torch

        from equiv.reference.building import load_file

        module = cloudpickle.loads(artifact.read_bytes())() if artifact.name == RECIPE else load_file(artifact).eval()
        return _Session(module, signature, None if self.precision == "float32" else getattr(torch, self.precision))


class _Session(Session):
    def __init__(self, module: "torch.nn.Module", signature: Signature, narrow: "torch.dtype | None") -> None:
        from equiv.reference.building import snapshot

        self._module = module.to(narrow) if narrow else module
        self._narrow = narrow
        self._restore = snapshot(module)
        self.inputs = {port.name: Declared() for port in signature.inputs}
        self.outputs = [port.name for port in signature.outputs]

    def reset(self) -> None:
        self._restore()
        getattr(self._module, "reset_stream", lambda: None)()

    def run(self, feed: Arrays) -> Arrays:
        import torch

        from equiv.reference.flat import leaves
        from equiv.reference.runner import to_numpy, to_torch

        arguments = to_torch(feed[name] for name in self.inputs)
        with torch.no_grad():
            result = self._module(
                *(x.to(self._narrow) if self._narrow and x.is_floating_point() else x for x in arguments)
            )
        tensors = [to_numpy(tensor) for _, tensor in leaves(result, "the result")]
        if len(tensors) != len(self.outputs):
            raise EquivError(f"it returns {len(tensors)} tensor(s), and the case expects: {', '.join(self.outputs)}")
        return dict(zip(self.outputs, tensors, strict=True))
