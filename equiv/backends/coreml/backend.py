"""The two backends and their options."""

import sys
from collections.abc import Sequence
from pathlib import Path

from equiv.backends.contract import Backend, PortableSession, Program
from equiv.backends.coreml.options import CoreMLOptions
from equiv.backends.quantizer import StoredWeight
from equiv.records.errors import CaseError
from equiv.records.tensors import AskedPrecision, Signature
from equiv.sessions import Execution, Session
from equiv.sessions.contract import UNKNOWN
from equiv.sessions.coreml.toolchain import import_quietly

EXPORT_MODULES = "sympy.tensor.tensor", "torch._dynamo", "torch.export._trace"


class Converter(Backend[CoreMLOptions]):
    """What the two share, so that one conversion serves both."""

    Options = CoreMLOptions
    packages = ("coremltools",)
    install = "pip install coremltools 'numpy<2.4' (the extra `pytest-equiv[coreml]`)"
    precisions = ("float32", "float16")
    unoptimized = {"optimize": False}  # noqa: RUF012

    def __init__(self, options: CoreMLOptions, precision: AskedPrecision = "float32") -> None:
        if precision == "int8":
            raise CaseError("'precision' is what a package computes in, float16 or float32; int8 weights need no key")
        super().__init__(options, precision)

    @classmethod
    def missing_packages(cls) -> str | None:
        if sys.platform == "win32":
            return "coremltools cannot write or read an ML program on Windows"
        return super().missing_packages()

    def conversion_key(self) -> object:
        options = self.options
        return options.exporter, options.deployment_target, options.optimize, options.keep_float32, self.precision

    def converter_imports(self) -> Sequence[str]:
        return ("coremltools", *(EXPORT_MODULES if self.options.exporter == "export" else ()))

    def runtime_imports(self) -> Sequence[str]:
        return "torch", "coremltools"

    def convert(self, program: Program, directory: Path) -> Path:
        import_quietly()
        from equiv.backends.coreml.conversion import convert

        path = directory / "model.mlpackage"
        convert(program, path, self.options, self.precision)
        return path

    def bug_script(self, signature: Signature) -> str | None:
        if self.options.keep_float32:
            return None
        import_quietly()
        from equiv.backends.coreml.conversion import bug_script

        return bug_script(signature, self.options, self.precision, is_interpreted=isinstance(self, CoreMLProgram))

    def is_quantized(self, artifact: Path) -> bool:
        import_quietly()
        from equiv.backends.coreml.compression import is_compressed

        return is_compressed(artifact)

    def stored_weights(self, artifact: Path) -> Sequence[StoredWeight]:
        import_quietly()
        from equiv.backends.coreml.compression import stored_weights

        return stored_weights(artifact)


class CoreML(Converter):
    runtime = "Apple's Core ML runtime"

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform != "darwin":
            return "Apple's Core ML runtime needs macOS; 'coreml-mil' checks the conversion here"
        return super().unavailable()

    def load(self, artifact: Path, signature: Signature) -> Session:
        import_quietly()
        from equiv.sessions.coreml.native import open_session

        return open_session(artifact, signature, self.precision, self.options.compute_units)

    def portable_session(self, artifact: Path) -> PortableSession:
        settings = {"precision": self.precision, "compute_units": self.options.compute_units}
        return PortableSession("equiv.sessions.coreml.native", settings, self.files_of(artifact))


class CoreMLProgram(Converter):
    runtime = "an interpreter of the Core ML program, not Apple's runtime"
    is_worth_timing = False

    def load(self, artifact: Path, signature: Signature) -> Session:
        import_quietly()
        from equiv.backends.coreml.mil import Interpreter
        from equiv.sessions.coreml.package import Package
        from equiv.sessions.coreml.session import PackageSession

        package = Package.read(artifact)
        interpreter = Interpreter(package.function())
        return PackageSession(package, interpreter, signature, Execution(package.precision or UNKNOWN, "CPU"))
