"""Core ML's part of a script for a bug report."""

import ast
from pathlib import Path

from equiv.records.tensors import Signature

CONVERSION = """
def convert_and_run(model, examples, inputs):
    import coremltools as ct

    def as_fed(tensor):
        return tensor.numpy().astype(np.float32 if tensor.is_floating_point() else np.int32)

    types = []
    for index, (tensor, dynamic) in enumerate(zip(examples[0], {dynamic!r})):
        shape = [ct.RangeDim(*dynamic[i], default=n) if i in dynamic else n for i, n in enumerate(tensor.shape)]
        types.append(ct.TensorType(f"input{{index}}", shape, as_fed(tensor).dtype.type))
    torch.backends.mha.set_fastpath_enabled(False)
    converted = ct.convert(
        torch.jit.trace(model, examples[0], check_trace=False),
        inputs=types,
        convert_to="mlprogram",
        minimum_deployment_target=ct.target.{target},
        compute_precision=ct.precision.{precision},
        compute_units=ct.ComputeUnit.{units},
        skip_model_load={is_interpreted},
    )
    feed = {{f"input{{index}}": as_fed(tensor) for index, tensor in enumerate(inputs)}}
{running}
    return [results[output.name] for output in converted.get_spec().description.output]
"""
NATIVE = "    results = converted.predict(feed)"
INTERPRETED = """\
    spec = converted.get_spec()
    program = load(spec, spec.specificationVersion, converted.weights_dir)
    print(program)
    results, _ = Interpreter(program.functions["main"]).predict(feed, {})
    # On a Mac, without `skip_model_load`, `results = converted.predict(feed)` does the same."""
INTERPRETER = """
# From here to `load_data` is an interpreter of ML programs, so that this runs without a Mac.
from coremltools.converters.mil.frontend.milproto.load import load

Array, Arrays = np.ndarray, dict
"""


def script(signature: Signature, target: str, precision: str, units: str, is_interpreted: bool) -> str:
    conversion = CONVERSION.format(
        dynamic=[dict(port.dynamic) for port in signature.inputs],
        target=target.replace("os", "OS"),
        precision=precision.upper(),
        units=units.upper(),
        is_interpreted=is_interpreted,
        running=INTERPRETED if is_interpreted else NATIVE,
    )
    return (
        "\n".join([conversion, INTERPRETER, *map(_standalone, _interpreter_files())]) if is_interpreted else conversion
    )


def _interpreter_files() -> list[Path]:
    """Each after those that it needs. No two define one name."""
    folder = Path(__file__).with_name("mil")
    kernels = sorted((folder / "kernels").glob("[a-z]*.py"), key=lambda path: (path.stem != "registry", path))
    return [folder / "slot.py", *kernels, folder / "operators.py", folder / "interpreter.py"]


def _standalone(path: Path) -> str:
    """Its code, without its docstring and without anything of ours."""
    _, *statements = ast.parse(path.read_text(encoding="utf-8")).body
    own = [
        node for node in statements if not (isinstance(node, ast.ImportFrom) and f"{node.module}".startswith("equiv"))
    ]
    return ast.unparse(ast.Module(own, [])).replace("EquivError", "RuntimeError") + "\n"
