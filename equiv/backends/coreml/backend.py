"""The two backends and their options."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from equiv.backends.contract import Backend, Program, Session
from equiv.backends.coreml.toolchain import import_quietly
from equiv.records.spec import AnyCase, Spec
from equiv.records.tensors import Signature

DeploymentTarget = Literal[
    "ios15", "ios16", "ios17", "ios18", "ios26", "macos12", "macos13", "macos14", "macos15", "macos26"
]


class CoreMLOptions(Spec):
    deployment_target: Annotated[DeploymentTarget, AnyCase] = "ios17"
    """The oldest system that the model must run on. It decides which operators the converter may use."""
    optimize: bool = True
    """Whether the converter's optimisation passes run."""
    compute_units: Annotated[Literal["cpu_only", "cpu_and_gpu", "cpu_and_ne", "all"], AnyCase] = "cpu_only"
    """Where Apple's runtime may compute. The interpreter has no use for it."""


class Converter(Backend[CoreMLOptions]):
    """What the two share, so that one conversion serves both."""

    Options = CoreMLOptions
    packages = ("coremltools",)
    install = "pip install coremltools 'numpy<2.4' (the extra `pytest-equiv[coreml]`)"
    precisions = ("float32", "float16")
    unoptimized = {"optimize": False}  # noqa: RUF012

    def conversion_key(self) -> object:
        return self.options.deployment_target, self.options.optimize, self.precision

    def converter_imports(self) -> Sequence[str]:
        return ("coremltools",)

    def runtime_imports(self) -> Sequence[str]:
        return "torch", "coremltools"

    def convert(self, program: Program, directory: Path) -> Path:
        import_quietly()
        from equiv.backends.coreml.conversion import convert

        path = directory / "model.mlpackage"
        convert(program, path, self.precision, self.options.deployment_target, self.options.optimize)
        return path


class CoreML(Converter):
    runtime = "Apple's Core ML runtime"

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform != "darwin":
            return "Apple's Core ML runtime needs macOS; 'coreml-mil' checks the conversion here"
        return super().unavailable()

    def load(self, artifact: Path, signature: Signature) -> Session:
        import_quietly()
        from equiv.backends.coreml.native import Native
        from equiv.backends.coreml.package import Package
        from equiv.backends.coreml.session import PackageSession

        package = Package.read(artifact)
        return PackageSession(package, Native(package, self.options.compute_units), signature)


class CoreMLProgram(Converter):
    runtime = "an interpreter of the Core ML program, not Apple's runtime"

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform == "win32":
            return "coremltools cannot write or read an ML program on Windows"
        return super().unavailable()

    def load(self, artifact: Path, signature: Signature) -> Session:
        import_quietly()
        from equiv.backends.coreml.mil import Interpreter
        from equiv.backends.coreml.package import Package
        from equiv.backends.coreml.session import PackageSession

        package = Package.read(artifact)
        return PackageSession(package, Interpreter(package.function()), signature)
