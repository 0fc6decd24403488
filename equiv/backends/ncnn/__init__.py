"""ncnn, converted by the pnnx binary."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from equiv.backends.bug_scripts import standalone
from equiv.backends.contract import Backend, PortableSession, Program
from equiv.backends.onnxruntime import OnnxOptions, OnnxRuntime
from equiv.backends.quantizer import KeptModules
from equiv.backends.registry import versions
from equiv.case.fields import Code, FilePath, Size, Symbol, TensorName
from equiv.case.schema import OneOrMore
from equiv.records.errors import CaseError, EquivError
from equiv.records.spec import AnyCase, Spec
from equiv.records.tensors import Signature
from equiv.sessions.ncnn.graph import NO_FP16_STORAGE, read_layers, script_beside
from equiv.workers.cache import file_digest
from equiv.workers.usercode import resolve

if TYPE_CHECKING:
    from equiv.sessions.ncnn.session import NcnnSession

ONNX_PACKAGES = "onnx", "onnx_ir", "onnxscript"

BUG_SCRIPT = r"""
def convert_and_run(model, examples, inputs):
    import re

    import ncnn
    import pnnx

    arrays = [[tensor.numpy() for tensor in example] for example in examples]
    path = write_model(model, arrays[0], Path.cwd(), {exporter!r}, {dynamic!r})
    status, log = run_pnnx({binary}, path, arrays, {arguments!r})
    if status:
        raise RuntimeError(log)
    with open("model.ncnn.param") as param, open("model_ncnn.py") as script:
        layers = param.read()
        # Only the script that pnnx writes tells each blob's batch axis. 233 is none.
        axes = dict(re.findall(r"(\w+)\.numpy\((?:\), )?batch_index=(\d+)", script.read()))
    print(layers)

    net = ncnn.Net()
    for name, value in {options!r}.items():
        setattr(net.opt, name, value)
    if net.load_param("model.ncnn.param") or net.load_model("model.ncnn.bin"):
        raise RuntimeError("ncnn cannot load the model")
    # An embedding takes int32, and every other layer float32.
    integers = np.int32 if "\nEmbed " in layers else np.float32
    arrays = [np.ascontiguousarray(x.numpy(), np.float32 if x.is_floating_point() else integers) for x in inputs]
    results = []
    with net.create_extractor() as extractor:
        for index, (blob, array) in enumerate(zip(net.input_names(), arrays)):
            extractor.input(blob, ncnn.Mat(array, batch_index=int(axes.get(f"in{{index}}", 233))).clone())
        for blob in {outputs!r}:
            code, mat = extractor.extract(blob)
            if code:
                raise RuntimeError(f"ncnn cannot compute {{blob}}")
            axis = int(axes.get(blob, 233))
            results.append(np.array(mat.numpy(batch_index=0 if axis == 233 and mat.n > 1 else axis)))
    return results


"""


class NcnnOptions(Spec):
    exporter: Annotated[Literal["torchscript", "onnx"], AnyCase] = "torchscript"
    """The kind of file that pnnx is given."""
    options: dict[str, bool | int] = Field(default_factory=dict)
    """Fields of `net.opt`."""
    layers: Code | None = None
    """A function that registers custom layers on the net it is given."""
    batch_axes: dict[TensorName, Size | None] = Field(default_factory=dict)
    pnnx: FilePath | None = None
    pnnx_args: Annotated[tuple[str, ...], OneOrMore] = ()
    keep_float32: KeptModules = ()


class Ncnn(Backend[NcnnOptions]):
    runtime = "ncnn"
    Options = NcnnOptions
    packages = ("ncnn",)
    converter_packages = ("pnnx",)
    install = "pip install ncnn pnnx onnxscript (the extra `pytest-equiv[ncnn]`)"
    precisions = ("float32", "float16", "bfloat16")
    converts_onnx = True
    # pnnx's level 0 writes graphs that ncnn cannot load; level 1 is the least, and fuses no layers.
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"pnnx_args": ["optlevel=1"]}

    def conversion_key(self) -> object:
        binary = self.options.pnnx and file_digest(self.options.pnnx)
        # An argument may name a file, such as a library of custom operators.
        named = [Path(part) for argument in self.options.pnnx_args for part in argument.partition("=")[2].split(",")]
        files = [file_digest(path) for path in named if path.is_file()]
        exporter = versions(ONNX_PACKAGES) if self.options.exporter == "onnx" else None
        narrowing = self.precision == "float16", self.options.keep_float32
        return self.options.exporter, exporter, binary, self.options.pnnx_args, files, narrowing

    def converter_imports(self) -> Sequence[str]:
        return OnnxRuntime(OnnxOptions()).converter_imports() if self.options.exporter == "onnx" else ()

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        # Both trade exactness for speed, and in float16 they lose more than rounding does.
        shortcuts = ("use_winograd_convolution", "use_fp16_arithmetic") if self.precision == "float16" else ()
        return [{"options": {**self.options.options, name: False}} for name in shortcuts]

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.backends.ncnn import pnnx

        exporter = self.options.exporter
        if exporter == "onnx" and not program.write_onnx and (missing := self._lacking(ONNX_PACKAGES)):
            raise EquivError(f"`exporter: onnx` needs more packages. {missing}")
        param = pnnx.convert(program, directory, exporter, self.options.pnnx, self._pnnx_arguments())
        if self.options.keep_float32:
            self._keep_layers(program, param)
        return param

    def _keep_layers(self, program: Program, param: Path) -> None:
        from equiv.backends.ncnn.marks import keep, layers_to_keep

        plain = Ncnn(self.options.model_copy(update={"keep_float32": (), "options": {}}))
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            in_float32 = plain.convert(program, Path(scratch))
            session = plain.load(in_float32, program.signature)
            keep(param, in_float32, layers_to_keep(program, self.options.keep_float32, session))

    def load(self, artifact: Path, signature: Signature) -> "NcnnSession":
        from equiv.sessions.ncnn.session import NcnnSession

        register = resolve(self.options.layers) if self.options.layers else None
        return NcnnSession(artifact, signature, self._net_options(), register, self.options.batch_axes)

    def files_of(self, artifact: Path) -> Sequence[Path]:
        return [path for path in (artifact.with_suffix(".param"), artifact.with_suffix(".bin")) if path.is_file()]

    def portable_session(self, artifact: Path) -> PortableSession:
        param = artifact.with_suffix(".param")
        files = [path for path in (param, param.with_suffix(".bin"), script_beside(param)) if path.is_file()]
        layers = self.options.layers
        if callable(layers):
            raise CaseError("a function cannot be sent to a device; give 'layers' as 'file.py:name'")
        sources: list[Path] = []
        if layers and isinstance(layers.source, Path):
            sources.append(layers.source)
            layers = Symbol(layers.source.stem, layers.name)
        settings = {
            "options": self._net_options(),
            "layers": layers and str(layers),
            "batch_axes": self.options.batch_axes,
        }
        return PortableSession("equiv.sessions.ncnn.session", settings, files, sources)

    def bug_script(self, signature: Signature) -> str | None:
        from equiv.backends.ncnn import recipe

        if self.options.keep_float32:
            return None
        main = BUG_SCRIPT.format(
            exporter=self.options.exporter,
            dynamic=[list(port.dynamic) for port in signature.inputs],
            binary=repr(str(self.options.pnnx)) if self.options.pnnx else "pnnx.EXEC_PATH",
            arguments=self._pnnx_arguments(),
            options=self._net_options(),
            outputs=[f"out{index}" for index in range(len(signature.outputs))],
        )
        return main + standalone(recipe)

    def is_quantized(self, artifact: Path) -> bool:
        return any(layer.is_quantized for layer in read_layers(artifact.with_suffix(".param")))

    def has_float32_parts(self, artifact: Path) -> bool:
        return any(layer.mask & NO_FP16_STORAGE for layer in read_layers(artifact.with_suffix(".param")))

    def _pnnx_arguments(self) -> list[str]:
        return [f"fp16={int(self.precision == 'float16')}", *self.options.pnnx_args]

    def _net_options(self) -> dict[str, bool | int]:
        half, brain = self.precision == "float16", self.precision == "bfloat16"
        settings = {
            "num_threads": self.threads,
            "use_fp16_storage": half,
            "use_fp16_packed": half,
            "use_fp16_arithmetic": half,
            "use_bf16_storage": brain,
        }
        stated = {name.lower(): value for name, value in self.options.options.items()}
        if brain and stated.get("use_vulkan_compute"):
            settings["use_bf16_packed"] = True  # Few GPUs have bfloat16 storage, and all can pack it.
        return settings | stated
