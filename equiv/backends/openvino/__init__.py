"""OpenVINO, from a PyTorch module or an ONNX file."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from equiv.backends import onnx_outline
from equiv.backends.bug_scripts import standalone
from equiv.backends.contract import Backend, PortableSession, Program
from equiv.backends.quantizer import KeptModules
from equiv.records.errors import CaseError, EquivError
from equiv.records.spec import AnyCase, Spec
from equiv.records.tensors import Port, Signature
from equiv.sessions import Session

SESSION = "equiv.sessions.openvino.session"
BUG_SCRIPT = """
def convert_and_run(model, examples, inputs):
    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    converted = to_openvino(decoder_of({source}, examples[0]), **{recipe!r})
    ov.save_model(converted, "model.xml", compress_to_fp16=False)
    core = ov.Core()
    for kind, properties in {guards!r}.items():
        core.set_property(kind, properties)
    request = core.compile_model("model.xml", {device_name!r}, {config!r}).create_infer_request()
    request.infer([tensor.numpy() for tensor in inputs])
    return [tensor.data.copy() for tensor in request.output_tensors]


"""

Capitals = Annotated[str, AfterValidator(str.upper)]
Setting = Annotated[str, BeforeValidator(lambda value: ("NO", "YES")[value] if isinstance(value, bool) else value)]


class OpenVinoOptions(Spec):
    exporter: Annotated[Literal["torchscript", "dynamo"], AnyCase] = "torchscript"
    """Whether the converter traces the module, or is given it through `torch.export`."""
    transformations: bool = True
    """Whether the converter simplifies the graph."""
    device_name: Capitals = "CPU"
    config: dict[Capitals, Setting] = Field(default_factory=dict)
    """Properties for `compile_model`."""
    fusion: bool = True
    """Whether the runtime may fuse operators."""
    keep_float32: KeptModules = ()

    @field_validator("config")
    @classmethod
    def _leaves_precision_alone(cls, config: dict[str, str]) -> dict[str, str]:
        if "INFERENCE_PRECISION_HINT" in config:
            raise ValueError("in place of INFERENCE_PRECISION_HINT use 'precision', which also chooses the tolerance")
        return config


class OpenVino(Backend[OpenVinoOptions]):
    runtime = "OpenVINO"
    Options = OpenVinoOptions
    packages = ("openvino",)
    install = "pip install openvino (the extra `pytest-equiv[openvino]`)"
    precisions = ("float32", "float16", "bfloat16")
    converts_onnx = True
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"transformations": False, "fusion": False}

    def conversion_key(self) -> object:
        options = self.options
        return options.exporter, options.transformations, self.precision, options.keep_float32

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        return [{"fusion": False}, {"exporter": "dynamo" if self.options.exporter == "torchscript" else "torchscript"}]

    def converter_imports(self) -> Sequence[str]:
        return (SESSION,)

    def runtime_imports(self) -> Sequence[str]:
        return (SESSION,)

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.sessions.openvino.session import reason  # Importing this first turns the telemetry off.

        # isort: split
        import openvino as ov
        from openvino.frontend import OpConversionFailure

        from equiv.backends.exporting import explaining_dynamic_axes
        from equiv.backends.openvino.marks import keep_named

        if self.options.keep_float32 and self.precision == "bfloat16":
            raise CaseError("keep_float32: OpenVINO cannot keep anything out of bfloat16; remove it, or use float16")
        path = directory / "model.xml"
        with TemporaryDirectory(dir=directory, ignore_cleanup_errors=True) as scratch:
            try:
                if program.write_onnx:  # The file keeps its own names and shapes.
                    program.write_onnx(source := Path(scratch, "model.onnx"))
                    model = ov.convert_model(source) if self.options.transformations else ov.Core().read_model(source)
                    keep_named(model, self.options.keep_float32)
                else:
                    model = explaining_dynamic_axes(self._from_module, program, "OpenVINO")
            except OpConversionFailure as error:
                raise EquivError(_refusal(reason(error))) from None
            if self.options.keep_float32:  # The compression heeds the marks only once they have been read from a file.
                ov.save_model(model, marked := Path(scratch, "marked.xml"), compress_to_fp16=False)
                model = ov.Core().read_model(marked)
            ov.save_model(model, path, compress_to_fp16=self.precision == "float16")
            del model  # It maps the weights of the file that it came from, and Windows cannot remove an open file.
        return path

    def _from_module(self, program: Program) -> Any:
        from equiv.backends.keeping import marking
        from equiv.backends.openvino.marks import keep_marked, name_marked
        from equiv.backends.openvino.recipe import decoder_of, to_openvino

        with marking(program.module, self.options.keep_float32):
            source = program.export() if self.options.exporter == "dynamo" else program.module
            decoder = decoder_of(source, program.tensors())
        if self.options.keep_float32:
            name_marked(decoder)
        model = to_openvino(decoder, **self._recipe(program.signature))
        keep_marked(model)
        return model

    def _recipe(self, signature: Signature) -> dict[str, Any]:
        """The arguments of `to_openvino` that a bug script spells out."""
        return {
            "inputs": {port.name: (_sizes_of(port), port.dtype) for port in signature.inputs},
            "outputs": [port.name for port in signature.outputs],
            "transformations": self.options.transformations,
        }

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.sessions.openvino.session import OpenVinoSession

        return OpenVinoSession(artifact, signature, **self._settings())

    def files_of(self, artifact: Path) -> Sequence[Path]:
        beside = onnx_outline.files_beside(artifact) if artifact.suffix == ".onnx" else [artifact.with_suffix(".bin")]
        return [path for path in (artifact, *beside) if path.is_file()]

    def portable_session(self, artifact: Path) -> PortableSession:
        return PortableSession(SESSION, self._settings(), self.files_of(artifact))

    def bug_script(self, signature: Signature) -> str | None:
        from equiv.backends.exporting import dynamic_shapes_source
        from equiv.backends.openvino import recipe
        from equiv.sessions.openvino.devices import guards

        options = self.options
        if self.precision != "float32" or not options.fusion:
            return None
        exported = f"torch.export.export(model, examples[0], dynamic_shapes={dynamic_shapes_source(signature)})"
        main = BUG_SCRIPT.format(
            source=exported if options.exporter == "dynamo" else "model",
            recipe=self._recipe(signature),
            device_name=options.device_name,
            guards=guards(options.device_name, self.precision, self.threads, options.fusion),
            config=options.config,
        )
        return main + standalone(recipe)

    def is_quantized(self, artifact: Path) -> bool:
        from equiv.sessions.openvino.session import is_quantized

        return is_quantized(artifact)

    def _settings(self) -> dict[str, Any]:
        options = self.options.model_dump(include={"device_name", "config", "fusion"})
        return {"threads": self.threads, "precision": self.precision, **options}


def _sizes_of(port: Port) -> list[int]:
    """As OpenVINO writes a shape. It needs no bound for a dynamic axis."""
    return [-1 if axis in port.dynamic else size for axis, size in enumerate(port.shape)]


def _refusal(message: str) -> str:
    """The operators that failed, and why. The converter's own message spreads that over a page."""
    log = message.partition("To facilitate the conversion")[0].strip()
    listed = re.findall(r"^-- (?:Conversion is failed for|No conversion rule found for operations): (.*)", log, re.M)
    operators = [name for name in ", ".join(listed).split(", ") if name not in ("", "SequenceMark")]
    if not operators:
        return f"OpenVINO cannot convert the model.\n{log}"
    reasons = dict.fromkeys(re.findall(r"^\[\w+ Frontend\] (.*)", log, re.M))
    return "\n".join([f"OpenVINO cannot convert {', '.join(operators)}.", *reasons])
