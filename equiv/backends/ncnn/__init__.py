"""ncnn, converted by the pnnx binary."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from equiv.backends.contract import Backend, PortableSession, Program
from equiv.cache import file_digest
from equiv.case.fields import Code, FilePath, Size, Symbol, TensorName
from equiv.case.schema import OneOrMore
from equiv.records.errors import CaseError
from equiv.records.spec import Spec
from equiv.records.tensors import Signature
from equiv.sessions import Session
from equiv.sessions.ncnn.graph import script_beside
from equiv.usercode import resolve

# A layer's `int8_scale_term` is its parameter 8 or 18, depending on its kind.
QUANTIZED_LAYER = re.compile(
    r"""^(Quantize|Requantize
        |(Convolution|ConvolutionDepthWise|InnerProduct|RNN|LSTM|GRU)\s.*\s8=[1-9]
        |(Embed|Gemm|MultiHeadAttention|SDPA)\s.*\s18=[1-9])""",
    re.MULTILINE | re.VERBOSE,
)

BUG_SCRIPT = r"""
def convert_and_run(model, examples, inputs):
    import re
    import subprocess

    import ncnn
    import pnnx

    torch.jit.trace(model, examples[0], check_trace=False).save("model.pt")
    command = [{binary}, "model.pt", *{arguments!r}]
    for flag, example in zip(("input", "input2"), examples):
        for index, tensor in enumerate(example):
            np.save(f"{{flag}}_{{index}}.npy", tensor.numpy())
        command.append(flag + "=" + ",".join(f"{{flag}}_{{index}}.npy" for index in range(len(example))))
    subprocess.run(command, check=True, capture_output=True)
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
    options: dict[str, bool | int] = Field(default_factory=dict)
    """Fields of `net.opt`."""
    layers: Code | None = None
    """A function that registers custom layers on the net it is given."""
    batch_axes: dict[TensorName, Size | None] = Field(default_factory=dict)
    pnnx: FilePath | None = None
    pnnx_args: Annotated[tuple[str, ...], OneOrMore] = ()


class Ncnn(Backend[NcnnOptions]):
    runtime = "ncnn"
    Options = NcnnOptions
    packages = ("ncnn",)
    converter_packages = ("pnnx",)
    install = "pip install ncnn pnnx (the extra `pytest-equiv[ncnn]`)"
    precisions = ("float32", "float16", "bfloat16")
    converts_onnx = True
    # pnnx's level 0 writes graphs that ncnn cannot load; level 1 is the least, and fuses no layers.
    unoptimized: ClassVar[Mapping[str, Any] | None] = {"pnnx_args": ["optlevel=1"]}

    def conversion_key(self) -> object:
        binary = self.options.pnnx and file_digest(self.options.pnnx)
        # An argument may name a file, such as a library of custom operators.
        named = [Path(part) for argument in self.options.pnnx_args for part in argument.partition("=")[2].split(",")]
        files = [file_digest(path) for path in named if path.is_file()]
        return binary, self.options.pnnx_args, files, self.precision == "float16"

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        # Both trade exactness for speed, and in float16 they lose more than rounding does.
        shortcuts = ("use_winograd_convolution", "use_fp16_arithmetic") if self.precision == "float16" else ()
        return [{"options": {**self.options.options, name: False}} for name in shortcuts]

    def convert(self, program: Program, directory: Path) -> Path:
        from equiv.backends.ncnn import pnnx

        return pnnx.convert(program, directory, self.options.pnnx, self._pnnx_arguments())

    def load(self, artifact: Path, signature: Signature) -> Session:
        from equiv.sessions.ncnn.session import NcnnSession

        register = resolve(self.options.layers) if self.options.layers else None
        return NcnnSession(artifact, signature, self._net_options(), register, self.options.batch_axes)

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

    def bug_script(self, signature: Signature) -> str:
        return BUG_SCRIPT.format(
            binary=repr(str(self.options.pnnx)) if self.options.pnnx else "pnnx.EXEC_PATH",
            arguments=self._pnnx_arguments(),
            options=self._net_options(),
            outputs=[f"out{index}" for index in range(len(signature.outputs))],
        )

    def is_quantized(self, artifact: Path) -> bool:
        rows = artifact.with_suffix(".param").read_text(encoding="utf-8", errors="replace")
        return bool(QUANTIZED_LAYER.search(rows))

    def has_float32_parts(self, artifact: Path) -> bool:
        return False  # Its precision is an option of the runtime, and holds for every layer.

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
        return settings | {name.lower(): value for name, value in self.options.options.items()}
