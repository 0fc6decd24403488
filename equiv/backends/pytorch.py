"""PyTorch as a backend: for a variant, another precision, or a ready-made TorchScript or .pt2 file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from equiv.backends.contract import Backend, Program
from equiv.backends.quantizer import KeptModules
from equiv.records.errors import EquivError
from equiv.records.spec import Spec
from equiv.records.tensors import Arrays, AskedPrecision, Signature
from equiv.sessions import Declared, Execution, Session

if TYPE_CHECKING:
    from equiv.reference.flat import FlatModule

RECIPE = "model.recipe"


class PyTorchOptions(Spec):
    keep_float32: KeptModules = ()


class PyTorch(Backend[PyTorchOptions]):
    runtime = "PyTorch"
    Options = PyTorchOptions
    packages = ("torch",)
    install = "pip install torch"
    precisions = ("float32", "float16", "bfloat16")

    def convert(self, program: Program, directory: Path) -> Path:
        # Tracing would freeze branches that eager mode takes, so the model is built again where it runs.
        (directory / RECIPE).write_bytes(cloudpickle.dumps(program.rebuild))
        return directory / RECIPE

    def conversion_key(self) -> object:
        return None

    def files_of(self, artifact: Path) -> Sequence[Path]:
        return () if artifact.name == RECIPE else (artifact,)

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.reference.building import load_file
        from equiv.reference.flat import Calling, FlatModule

        if artifact.name == RECIPE:
            module = cloudpickle.loads(artifact.read_bytes())()
        else:
            calling = Calling([port.name for port in signature.inputs], {}, (), by_name=False)
            module = FlatModule(load_file(artifact).eval(), "forward", calling)
        return _Session(module, signature, self.precision, self.options.keep_float32)


class _Session(Session):
    def __init__(
        self, module: "FlatModule", signature: Signature, precision: AskedPrecision, kept: Sequence[str]
    ) -> None:
        import torch

        self._module = module
        self._dtype = getattr(torch, precision)
        self._precision = precision
        self._kept = kept
        self.inputs = {port.name: Declared() for port in signature.inputs}
        self.outputs = [port.name for port in signature.outputs]

    def reset(self) -> None:
        from equiv.backends.halving import narrow_weights

        self._module.reset_stream()
        if self._precision != "float32":
            narrow_weights(self._module, self._dtype, self._kept)

    def execution(self) -> Execution:
        return Execution(self._precision, "CPU")

    def run(self, feed: Arrays) -> Arrays:
        import torch

        from equiv.backends.halving import halving
        from equiv.reference.arrays import to_numpy, to_torch

        arguments = to_torch(feed[name] for name in self.inputs)
        with torch.no_grad(), halving(self._module, self._dtype, self._kept) as cast:
            results = self._module(*(arguments if self._precision == "float32" else map(cast, arguments)))
        if len(results) != len(self.outputs):
            raise EquivError(f"it returns {len(results)} tensor(s), and the case expects: {', '.join(self.outputs)}")
        return dict(zip(self.outputs, map(to_numpy, results), strict=True))
