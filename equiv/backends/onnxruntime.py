"""ONNX Runtime, by either of PyTorch's exporters."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from equiv.backends import onnx_outline
from equiv.backends.bug_scripts import standalone
from equiv.backends.contract import Backend, PortableSession, Program
from equiv.backends.quantizer import KeptModules, OnnxQuantizer
from equiv.backends.registry import versions
from equiv.case.fields import Count, FilePath
from equiv.case.schema import OneOrMore
from equiv.records.errors import CaseError, EquivError
from equiv.records.spec import AnyCase, Spec
from equiv.records.tensors import AskedPrecision, Signature
from equiv.sessions import Session
from equiv.sessions.onnx_operators import short_name

# What the dynamo exporter imports on its first call. One that another version lacks is passed over.
DYNAMO_MODULES = (
    "onnxscript._framework_apis.torch_2_11",
    "sympy.tensor.tensor",
    "torch._dynamo",
    "torch._inductor.sizevars",
    "torch.export._trace",
    "torch.onnx._internal.exporter._compat",
)

BUG_SCRIPT = """
def convert_and_run(model, examples, inputs):
    import onnx
    import onnxruntime

    recipe = {recipe!r}
    export_onnx(model, examples[0], "model.onnx", **recipe)
    if {precision!r} == "float16":
        onnx.save(in_float16("model.onnx"), "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
    for key, value in {entries!r}.items():
        options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession("model.onnx", options, {providers!r})
    feed = dict(zip(recipe["inputs"], inputs))
    return session.run(None, {{port.name: feed[port.name].numpy() for port in session.get_inputs()}})


"""

Setting = Annotated[str, BeforeValidator(lambda value: str(int(value)) if isinstance(value, bool) else value)]
"""ONNX Runtime takes every setting as text, and a switch as 0 or 1."""


Names = Annotated[list[str], OneOrMore]


def _package_or_file(value: Any, as_file: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, str) and value.isidentifier() else as_file(value)


Libraries = Annotated[tuple[Annotated[FilePath, WrapValidator(_package_or_file)], ...], OneOrMore]
"""Each is a file, or the import name of a package that holds one."""


def _weight_type(value: Any) -> Any:
    return {"qint8": "QInt8", "quint8": "QUInt8"}.get(str(value).lower().removeprefix("quanttype."), value)


class Quantize(Spec):
    """The keyword arguments of `onnxruntime.quantization.quantize_dynamic`."""

    op_types_to_quantize: Names | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None
    weight_type: Annotated[Literal["QInt8", "QUInt8"], BeforeValidator(_weight_type)] | None = None
    nodes_to_quantize: Names | None = None
    nodes_to_exclude: Names | None = None
    use_external_data_format: bool | None = None
    extra_options: dict[str, Any] | None = None


class OnnxOptions(Spec):
    exporter: Annotated[Literal["dynamo", "torchscript"], AnyCase] | None = None
    """By default dynamo; for a TorchScript model, which dynamo cannot read, torchscript."""
    opset: Count | None = None
    optimization: Annotated[Literal["none", "basic", "extended", "all"], AnyCase] = "all"
    providers: Annotated[tuple[str, ...], OneOrMore, Field(min_length=1)] = ("CPUExecutionProvider",)
    provider_options: dict[str, dict[str, Setting]] = Field(default_factory=dict)
    session_entries: dict[str, Setting] = Field(default_factory=dict)
    custom_ops: Libraries = ()
    """Shared libraries of custom operators."""
    plugins: Libraries = ()
    """Shared libraries of execution providers."""
    hardware: Annotated[Literal["cpu", "gpu", "npu"], AnyCase] | None = None
    """What a plugin's provider runs on, if it offers several."""
    quantize: Quantize = Field(default_factory=Quantize)
    keep_float32: KeptModules = ()

    @model_validator(mode="after")
    def _options_have_a_provider(self) -> Self:
        for name in self.provider_options:
            if short_name(name) not in map(short_name, self.providers):
                raise ValueError(f"'provider_options' has '{name}', which 'providers' does not list; add it there")
        return self

    @model_validator(mode="after")
    def _hardware_has_a_plugin(self) -> Self:
        if self.hardware and not self.plugins:
            raise ValueError("'hardware' chooses among a plugin's devices; add 'plugins', or use 'provider_options'")
        return self


class OnnxRuntime(Backend[OnnxOptions]):
    runtime = "ONNX Runtime"
    Options = OnnxOptions
    packages = ("onnxruntime",)
    converter_packages = ("onnx", "onnxscript")
    install = "pip install onnxruntime onnx onnxscript (the extra `pytest-equiv[onnxruntime]`)"
    precisions = ("float32", "float16", "int8")  # Its CPU provider cannot load bfloat16 graphs.
    converts_onnx = True
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"optimization": "none"}
    quantizer = OnnxQuantizer(
        option="quantize",
        per_channel={"per_channel": True},
        unsigned={"weight_type": "QUInt8"},
        exclusions="nodes_to_exclude",
        exact_products={"session_entries": {"session.x64quantprecision": 1}},
        plain_export={"exporter": "torchscript"},
    )

    def __init__(self, options: OnnxOptions, precision: AskedPrecision = "float32") -> None:
        if precision != "int8" and options.quantize.model_fields_set:
            raise CaseError("'quantize' says how to make an int8 model; add 'precision: int8'")
        super().__init__(options, precision)

    def conversion_key(self) -> object:
        options = self.options
        narrowing = self.precision, options.quantize, options.keep_float32
        return options.exporter, options.opset, narrowing, versions(("onnx_ir",))

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        return [{"exporter": "dynamo" if self.options.exporter == "torchscript" else "torchscript"}]

    def converter_imports(self) -> Sequence[str]:
        if self.options.exporter == "torchscript":
            return "torch.onnx", "onnx"
        return "torch.onnx", "onnx", "onnxscript.function_libs.torch_lib.ops", *DYNAMO_MODULES

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.backends import onnx_files, onnx_keeping

        path, patterns = directory / "model.onnx", self.options.keep_float32
        if program.write_onnx:
            program.write_onnx(path)
            kept = onnx_keeping.named_nodes(path, patterns) if patterns else []
        else:
            self._export(program, path)
            kept = onnx_keeping.marked_nodes(path) if patterns else []
        self._check_opset(path)
        if self.precision == "float16":
            onnx_files.to_float16(path, kept)
        elif self.precision == "int8":
            onnx_files.to_int8(path, self.options.quantize.model_dump(exclude_none=True), kept)
        return path

    def _export(self, program: Program, path: Path) -> None:
        import torch

        from equiv.backends import onnx_files
        from equiv.backends.keeping import marking
        from equiv.backends.onnx_recipe import export_onnx

        scripted = any(isinstance(module, torch.jit.ScriptModule) for module in program.module.modules())
        if scripted and self.options.exporter is None:
            warnings.warn("exported with `exporter: torchscript`, as the model is TorchScript", stacklevel=1)
        recipe = self._recipe(program.signature, default_exporter="torchscript" if scripted else "dynamo")
        traces = recipe["exporter"] == "torchscript"
        with marking(program.module, self.options.keep_float32):
            # A TorchScript module inside a plain one is invisible to that exporter until both are traced.
            module = program.trace() if traces and scripted else program.module
            export_onnx(module, program.tensors(), str(path), **recipe, with_stacks=bool(self.options.keep_float32))
        if traces:
            onnx_files.restore_inputs(path, program.signature)

    def _recipe(self, signature: Signature, default_exporter: str = "dynamo") -> dict[str, Any]:
        """The arguments of `export_onnx` that a bug script spells out."""
        return {
            "exporter": self.options.exporter or default_exporter,
            "opset": self.options.opset,
            "inputs": {port.name: list(port.dynamic) for port in signature.inputs},
            "outputs": {port.name: list(port.dynamic) for port in signature.outputs},
        }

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

    def files_of(self, artifact: Path) -> Sequence[Path]:
        return [artifact, *onnx_outline.files_beside(artifact)]

    def portable_session(self, artifact: Path) -> PortableSession:
        return PortableSession("equiv.sessions.onnxruntime", self._settings(), self.files_of(artifact))

    def bug_script(self, signature: Signature) -> str | None:
        from equiv.backends import onnx_recipe
        from equiv.sessions.onnx_providers import providers_with_options
        from equiv.sessions.onnxruntime import LEVELS

        if self.precision == "int8" or self.options.keep_float32 or self.options.custom_ops or self.options.plugins:
            return None
        main = BUG_SCRIPT.format(
            recipe=self._recipe(signature),
            precision=self.precision,
            level=LEVELS[self.options.optimization],
            entries=self.options.session_entries,
            providers=providers_with_options(self._settings()["providers"]),
        )
        return main + standalone(onnx_recipe)

    def has_float32_parts(self, artifact: Path) -> bool:
        return onnx_outline.has_float32_parts(artifact)

    def is_quantized(self, artifact: Path) -> bool:
        return onnx_outline.is_quantized(artifact)

    def _settings(self) -> dict[str, Any]:
        options = self.options
        stated = {short_name(name): values for name, values in options.provider_options.items()}
        return {
            "threads": self.threads,
            "optimization": options.optimization,
            "providers": {name: stated.get(short_name(name), {}) for name in options.providers},
            "session_entries": options.session_entries,
            "precision": self.precision,
            "custom_ops": options.custom_ops,
            "plugins": options.plugins,
            "hardware": options.hardware,
        }
