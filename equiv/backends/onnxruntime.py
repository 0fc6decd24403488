"""ONNX Runtime, by either of PyTorch's exporters."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from equiv.backends.contract import Backend, PortableSession, Program
from equiv.case.fields import Count
from equiv.case.schema import OneOrMore
from equiv.records.errors import EquivError
from equiv.records.spec import AnyCase, Spec
from equiv.records.tensors import Signature
from equiv.sessions import Session

# What the dynamo exporter imports on its first call. One that another version lacks is passed over.
DYNAMO_MODULES = (
    "onnxscript._framework_apis.torch_2_11",
    "sympy.tensor.tensor",
    "torch._dynamo",
    "torch._inductor.sizevars",
    "torch.export._trace",
    "torch.onnx._internal.exporter._compat",
)

Setting = Annotated[str, BeforeValidator(lambda value: str(int(value)) if isinstance(value, bool) else value)]
"""ONNX Runtime takes every setting as text, and a switch as 0 or 1."""


class OnnxOptions(Spec):
    exporter: Annotated[Literal["dynamo", "torchscript"], AnyCase] | None = None
    """By default dynamo; for a TorchScript model, which dynamo cannot read, torchscript."""
    opset: Count | None = None
    optimization: Annotated[Literal["none", "basic", "extended", "all"], AnyCase] = "all"
    providers: Annotated[tuple[str, ...], OneOrMore, Field(min_length=1)] = ("CPUExecutionProvider",)
    provider_options: dict[str, dict[str, Setting]] = Field(default_factory=dict)
    session_entries: dict[str, Setting] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _options_have_a_provider(self) -> Self:
        for name in self.provider_options:
            if _short_name(name) not in map(_short_name, self.providers):
                raise ValueError(f"'provider_options' has '{name}', which 'providers' does not list; add it there")
        return self


class OnnxRuntime(Backend[OnnxOptions]):
    runtime = "ONNX Runtime"
    Options = OnnxOptions
    packages = ("onnxruntime", "onnx", "onnxscript")
    install = "pip install onnxruntime onnx onnxscript (the extra `pytest-equiv[onnxruntime]`)"
    precisions = ("float32", "float16")  # Its CPU provider cannot load bfloat16 graphs.
    converts_onnx = True
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"optimization": "none"}

    def conversion_key(self) -> object:
        from equiv.backends.registry import versions

        return self.options.exporter, self.options.opset, self.precision, versions(("onnx_ir",))

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        return [{"exporter": "dynamo" if self.options.exporter == "torchscript" else "torchscript"}]

    def converter_imports(self) -> Sequence[str]:
        if self.options.exporter == "torchscript":
            return "torch.onnx", "onnx"
        return "torch.onnx", "onnx", "onnxscript.function_libs.torch_lib.ops", *DYNAMO_MODULES

    def convert(self, program: Program, directory: Path) -> Path:
        path = directory / "model.onnx"
        if program.write_onnx:
            program.write_onnx(path)
        else:
            self._export(program, path)
        self._check_opset(path)
        if self.precision == "float16":
            _to_float16(path)
        return path

    def _export(self, program: Program, path: Path) -> None:
        import torch

        scripted = any(isinstance(module, torch.jit.ScriptModule) for module in program.module.modules())
        if scripted and self.options.exporter is None:
            warnings.warn("exported with `exporter: torchscript`, as the model is TorchScript", stacklevel=1)
        common: dict[str, Any] = {
            "input_names": [port.name for port in program.signature.inputs],
            "output_names": [port.name for port in program.signature.outputs],
            "opset_version": self.options.opset,
        }
        if self.options.exporter == "torchscript" or (scripted and self.options.exporter is None):
            # A TorchScript module inside a plain one is invisible to this exporter until both are traced.
            module = program.trace() if scripted else program.module
            axes = {
                port.name: {axis: f"{port.name}_{axis}" for axis in port.dynamic}
                for port in (*program.signature.inputs, *program.signature.outputs)
            }
            torch.onnx.export(module, program.tensors(), str(path), dynamo=False, dynamic_axes=axes, **common)
            _restore_inputs(path, program.signature)
        else:
            shapes = tuple(dict.fromkeys(port.dynamic, torch.export.Dim.DYNAMIC) for port in program.signature.inputs)
            dynamic = (shapes,) if any(shapes) else None
            torch.onnx.export(program.module, program.tensors(), path, dynamic_shapes=dynamic, verbose=False, **common)

    def _check_opset(self, path: Path) -> None:
        """The dynamo exporter only logs that it could not reach an opset."""
        if self.options.opset:
            import onnx

            imports = onnx.load(path, load_external_data=False).opset_import
            written = next((entry.version for entry in imports if not entry.domain), self.options.opset)
            if written != self.options.opset:
                raise EquivError(
                    f"the exporter wrote opset {written}, not {self.options.opset}; try another 'exporter'"
                )

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.sessions.onnxruntime import OnnxSession

        return OnnxSession(artifact, signature, **self._settings())

    def portable_session(self, artifact: Path) -> PortableSession:
        return PortableSession("equiv.sessions.onnxruntime", self._settings(), [artifact, *_external_data(artifact)])

    def has_float32_parts(self, artifact: Path) -> bool:
        import onnx

        graph = onnx.load(artifact, load_external_data=False).graph
        casts = [node for node in graph.node if node.op_type == "Cast"]
        widened = {
            cast.output[0] for cast in casts if onnx.helper.get_node_attr_value(cast, "to") == onnx.TensorProto.FLOAT
        }
        return bool(widened - {output.name for output in graph.output})

    def _settings(self) -> dict[str, Any]:
        options = self.options
        stated = {_short_name(name): values for name, values in options.provider_options.items()}
        return {
            "threads": self.threads,
            "optimization": options.optimization,
            "providers": {name: stated.get(_short_name(name), {}) for name in options.providers},
            "session_entries": options.session_entries,
        }


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _external_data(path: Path) -> list[Path]:
    """The files beside a model that hold its weights."""
    import onnx_ir

    model = onnx_ir.load(path)
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [attribute.value for node in model.graph.all_nodes() for attribute in node.attributes.values()]
    return sorted({path.parent / tensor.location for tensor in tensors if isinstance(tensor, onnx_ir.ExternalTensor)})


def _restore_inputs(path: Path, signature: Signature) -> None:
    """Put back the inputs that the exporter dropped as unread, so that the file still pairs with its case."""
    import numpy as np
    import onnx

    model = onnx.load(path, load_external_data=False)
    kept = {value.name for value in model.graph.input}
    dropped = {index: port for index, port in enumerate(signature.inputs) if port.name not in kept}
    if dropped and len(kept) + len(dropped) == len(signature.inputs):
        for index, port in dropped.items():
            shape = [None if axis in port.dynamic else size for axis, size in enumerate(port.shape)]
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            model.graph.input.insert(index, onnx.helper.make_tensor_value_info(port.name, element, shape))
        onnx.save(model, path)


def _to_float16(path: Path) -> None:
    """As ONNX Runtime's own tool does it: float16 inside, with the inputs and outputs as they were."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.topological_sort()
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    onnx.save(model.model, path, save_as_external_data=True, location=f"{path.name}.data")
