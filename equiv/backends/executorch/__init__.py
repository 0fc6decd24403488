"""ExecuTorch, through `torch.export`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from equiv.backends.bug_scripts import standalone
from equiv.backends.contract import Backend, PortableSession, Program
from equiv.backends.quantizer import NOTHING_QUANTIZED, KeptModules
from equiv.case.fields import Code, FilePath
from equiv.records.errors import CaseError, EquivError
from equiv.records.spec import Spec
from equiv.records.tensors import Signature
from equiv.sessions import Session
from equiv.workers.usercode import resolve

SESSION = "equiv.sessions.executorch.session"
# The runtime imports most of the converter, so one process serves as the template of both.
IMPORTS = ("torch", SESSION, "executorch.backends.xnnpack.partition.xnnpack_partitioner")

BUG_SCRIPT = """
def convert_and_run(model, examples, inputs):
    from executorch.runtime import Runtime

    exported = torch.export.export(model, examples[0], dynamic_shapes={shapes})
    program = Runtime.get().load_program(lower(exported, "forward", {partitioner!r}))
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
    keep_float32: KeptModules = ()


class ExecuTorch(Backend[ExecuTorchOptions]):
    runtime = "ExecuTorch"
    Options = ExecuTorchOptions
    packages = ("executorch",)
    install = "pip install executorch (the extra `pytest-equiv[executorch]`)"
    precisions = ("float32", "float16", "bfloat16", "int8")
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"partitioner": "none"}

    def conversion_key(self) -> object:
        return self.options.partitioner, self.options.method, self.precision, self.options.keep_float32

    def converter_imports(self) -> Sequence[str]:
        return IMPORTS[1:]

    def runtime_imports(self) -> Sequence[str]:
        return IMPORTS

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.backends.exporting import explaining_dynamic_axes

        path = directory / "model.pte"
        path.write_bytes(explaining_dynamic_axes(self._lowered, program, "ExecuTorch"))
        return path

    def _lowered(self, program: Program) -> bytes:
        import torch

        from equiv.backends.executorch import recipe
        from equiv.backends.keeping import is_marked, marking

        if self.precision == "int8":
            with marking(program.module, self.options.keep_float32):
                in_float = program.export()
            quantized = recipe.in_int8(in_float, program.tensors(), lambda node: is_marked(node.stack_trace))
            exported = replace(program, module=quantized).export()
        else:
            exported = program.export(getattr(torch, self.precision), self.options.keep_float32)
        content = recipe.lower(exported, self.options.method, self._partitioner())
        self._check(content, program.signature)
        return content

    def _partitioner(self) -> str | list[Any]:
        if isinstance(self.options.partitioner, str):
            return self.options.partitioner
        made = resolve(self.options.partitioner)()
        return list(made) if isinstance(made, list | tuple) else [made]

    def _check(self, content: bytes, signature: Signature) -> None:
        """The converter drops a dynamic axis, a partitioner or the quantisation without a word."""
        from equiv.sessions.executorch.outline import Outline

        outline = Outline.read(content, self.options.method)
        for port, made in zip(signature.inputs, outline.inputs, strict=True):
            if any(made.sizes[axis] < greatest or not made.is_dynamic for axis, (_, greatest) in port.dynamic.items()):
                limit = "at most" if made.is_dynamic else "only"
                raise EquivError(f"the converted program takes '{port.name}' {limit} in the shape {list(made.sizes)}")
        if not isinstance(self.options.partitioner, str) and not outline.delegates:
            raise EquivError(
                "the partitioner took no part of the model; for portable kernels alone, use `partitioner: none`"
            )
        if self.precision == "int8" and "int8" not in outline.types:
            raise EquivError(NOTHING_QUANTIZED)

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.sessions.executorch.session import ExecuTorchSession

        data = str(self.options.data) if self.options.data else None
        return ExecuTorchSession(artifact, signature, self.threads, self.options.method, data)

    def files_of(self, artifact: Path) -> Sequence[Path]:
        return [artifact, self.options.data] if self.options.data else [artifact]

    def portable_session(self, artifact: Path) -> PortableSession:
        data = self.options.data
        if data and data.parent != artifact.parent:
            raise CaseError("data: to be sent to a device, it must lie beside the artifact")
        settings = {"threads": self.threads, "method": self.options.method, "data": data and data.name}
        return PortableSession(SESSION, settings, self.files_of(artifact))

    def bug_script(self, signature: Signature) -> str | None:
        from equiv.backends.executorch import recipe
        from equiv.backends.exporting import dynamic_shapes_source

        if self.precision != "float32" or not isinstance(self.options.partitioner, str):
            return None
        main = BUG_SCRIPT.format(shapes=dynamic_shapes_source(signature), partitioner=self.options.partitioner)
        return main + standalone(recipe)

    def is_quantized(self, artifact: Path) -> bool:
        return "int8" in self._types_in(artifact)

    def has_float32_parts(self, artifact: Path) -> bool:
        return "float32" in self._types_in(artifact)

    def _types_in(self, artifact: Path) -> frozenset[str]:
        from equiv.sessions.executorch.outline import Outline

        return Outline.read(artifact.read_bytes(), self.options.method).types
