"""ExecuTorch, through `torch.export`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from equiv.backends.contract import Backend, PortableSession, Program
from equiv.case.fields import Code, FilePath
from equiv.records.errors import CaseError
from equiv.records.spec import Spec
from equiv.records.tensors import Signature
from equiv.sessions import Session

SESSION = "equiv.sessions.executorch.session"
# The runtime imports most of the converter, so one process serves as the template of both.
IMPORTS = ("torch", SESSION, "equiv.backends.executorch.conversion")

BUG_SCRIPT = """
def convert_and_run(model, examples, inputs):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    exported = torch.export.export(model, examples[0], dynamic_shapes={shapes})
    content = to_edge_transform_and_lower(exported, partitioner={partitioners}).to_executorch().buffer
    program = Runtime.get().load_program(content)
    return [result.numpy() for result in program.load_method("forward").execute(inputs)]
"""


def _word_or_code(value: Any, as_code: ValidatorFunctionWrapHandler) -> Any:
    word = str(value).lower()
    if word in ("xnnpack", "none"):
        return word
    if isinstance(value, str) and ":" not in value:
        raise ValueError("expected xnnpack, none, or 'file.py:function' for a function that returns partitioners")
    return as_code(value)


class ExecuTorchOptions(Spec):
    partitioner: Annotated[Code, WrapValidator(_word_or_code)] | Literal["xnnpack", "none"] = "xnnpack"
    """What hands parts of the graph to a delegate. With none, ExecuTorch's portable kernels run all of it."""
    method: str = "forward"
    data: FilePath | None = None
    """The .ptd file of a ready-made program that keeps its weights apart."""


class ExecuTorch(Backend[ExecuTorchOptions]):
    runtime = "ExecuTorch"
    Options = ExecuTorchOptions
    packages = ("executorch",)
    install = "pip install executorch (the extra `pytest-equiv[executorch]`)"
    precisions = ("float32", "float16", "bfloat16", "int8")
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"partitioner": "none"}

    def conversion_key(self) -> object:
        return self.options.partitioner, self.options.method, self.precision

    def converter_imports(self) -> Sequence[str]:
        return IMPORTS[1:]

    def runtime_imports(self) -> Sequence[str]:
        return IMPORTS

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.backends.executorch.conversion import convert

        path = directory / "model.pte"
        path.write_bytes(convert(program, self.options, self.precision))
        return path

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.sessions.executorch.session import ExecuTorchSession

        data = str(self.options.data) if self.options.data else None
        return ExecuTorchSession(artifact, signature, self.threads, self.options.method, data)

    def portable_session(self, artifact: Path) -> PortableSession:
        data = self.options.data
        if data and data.parent != artifact.parent:
            raise CaseError("data: to be sent to a device, it must lie beside the artifact")
        settings = {"threads": self.threads, "method": self.options.method, "data": data and data.name}
        return PortableSession(SESSION, settings, [artifact, data] if data else [artifact])

    def bug_script(self, signature: Signature) -> str | None:
        from equiv.backends.exporting import dynamic_shapes_source

        if self.precision != "float32" or not isinstance(self.options.partitioner, str):
            return None
        partitioners = "[XnnpackPartitioner()]" if self.options.partitioner == "xnnpack" else "[]"
        return BUG_SCRIPT.format(shapes=dynamic_shapes_source(signature), partitioners=partitioners)

    def is_quantized(self, artifact: Path) -> bool:
        return "int8" in self._types_in(artifact)

    def has_float32_parts(self, artifact: Path) -> bool:
        return "float32" in self._types_in(artifact)

    def _types_in(self, artifact: Path) -> frozenset[str]:
        from equiv.sessions.executorch.outline import Outline

        return Outline.read(artifact.read_bytes(), self.options.method).types
