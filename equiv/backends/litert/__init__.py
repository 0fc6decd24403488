"""LiteRT, formerly TensorFlow Lite, converted by litert-torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from equiv.backends.bug_scripts import standalone
from equiv.backends.contract import Backend, PortableSession
from equiv.backends.program import Program, refuse_torchscript, upper_bounds
from equiv.backends.quantizer import NOTHING_QUANTIZED, KeptModules
from equiv.records.errors import EquivError
from equiv.records.spec import AnyCase, Spec
from equiv.records.tensors import Signature
from equiv.sessions import Session

BUG_SCRIPT = """
def convert_and_run(model, examples, inputs):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    recipe = {recipe!r}
    content = to_tflite(model, examples[0], **recipe)
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.{resolver})
    run = interpreter.get_signature_runner()
    feed = {{name: tensor.numpy() for name, tensor in zip(recipe["inputs"], inputs)}}
    results = run(**{{name: feed[name].astype(port["dtype"]) for name, port in run.get_input_details().items()}})
    return [results[name] for name in recipe["outputs"]]


"""


class LiteRtOptions(Spec):
    enable_x64: bool = False
    """Whether 64-bit integers and floats are kept."""
    direct_lowering: bool = False
    """Whether the converter translates the operators that it can without JAX, which knows no dynamic axis."""
    delegate: Annotated[Literal["xnnpack", "none", "reference"], AnyCase] = "xnnpack"
    delegate_library: str | None = None
    """An external delegate, as the system's loader finds it where the model runs."""
    delegate_options: dict[str, str] = Field(default_factory=dict)
    signature: str | None = None
    keep_float32: KeptModules = ()

    @model_validator(mode="after")
    def _options_have_a_library(self) -> Self:
        if self.delegate_options and not self.delegate_library:
            raise ValueError("'delegate_options' are for a 'delegate_library', and there is none")
        return self


class LiteRt(Backend[LiteRtOptions]):
    runtime = "LiteRT"
    Options = LiteRtOptions
    packages = ("ai_edge_litert",)
    converter_packages = ("litert_torch",)
    install = "pip install litert-torch (the extra `pytest-equiv[litert]`), or ai-edge-litert for ready-made files"
    precisions = ("float32", "float16", "int8")
    has_dynamic_axes = False
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"delegate": "reference"}

    def conversion_key(self) -> object:
        options = self.options
        return options.enable_x64, options.direct_lowering, options.signature, self.precision, options.keep_float32

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        return [{"enable_x64": True}, {"direct_lowering": not self.options.direct_lowering}]

    def converter_imports(self) -> Sequence[str]:
        return "litert_torch", "ai_edge_quantizer.quantizer"

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.backends.exporting import explaining_dynamic_axes
        from equiv.backends.litert import recipe
        from equiv.backends.litert.marks import marked, marked_results

        def in_float32(program: Program) -> bytes:
            with marked(program.module, self.options.keep_float32) as module:
                return recipe.to_tflite(module, program.tensors(), **self._recipe(program.signature))

        refuse_torchscript(program)
        hint = (
            ""
            if self.options.direct_lowering
            else "With `direct_lowering: true` it takes a dynamic axis in more layers."
        )
        content = explaining_dynamic_axes(in_float32, program, "litert-torch", hint)
        if self.precision != "float32":
            patterns = self.options.keep_float32
            kept = marked_results(content, program.module, patterns) if patterns else []
            content = recipe.with_narrow_weights(content, self.precision, kept)
        path = directory / "model.tflite"
        path.write_bytes(content)
        if self.precision == "int8" and not self.is_quantized(path):
            raise EquivError(NOTHING_QUANTIZED)
        return path

    def _recipe(self, signature: Signature) -> dict[str, Any]:
        """The arguments of `to_tflite` that a bug script spells out."""
        return {
            "inputs": {port.name: upper_bounds(port) for port in signature.inputs},
            "outputs": [port.name for port in signature.outputs],
            "signature": self.options.signature or "serving_default",
            "enable_x64": self.options.enable_x64,
            "direct_lowering": self.options.direct_lowering,
        }

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.sessions.litert import LiteRtSession

        return LiteRtSession(artifact, signature, **self._settings())

    def portable_session(self, artifact: Path) -> PortableSession:
        return PortableSession("equiv.sessions.litert", self._settings(), [artifact])

    def bug_script(self, signature: Signature) -> str | None:
        from equiv.backends.litert import recipe
        from equiv.sessions.litert import RESOLVERS

        if self.precision != "float32" or self.options.delegate_library:
            return None
        resolver = RESOLVERS[self.options.delegate].name
        return BUG_SCRIPT.format(recipe=self._recipe(signature), resolver=resolver) + standalone(recipe)

    def is_quantized(self, artifact: Path) -> bool:
        from equiv.sessions.litert import is_quantized

        return is_quantized(artifact.read_bytes())

    def _settings(self) -> dict[str, Any]:
        delegation = self.options.model_dump(include={"delegate", "delegate_library", "delegate_options"})
        return {"threads": self.threads, "signature_key": self.options.signature, **delegation}
