"""What a backend provides. It knows nothing of schedules, goldens or tolerances.

A backend's module is imported while case files are collected, so it imports its toolchain inside its methods.
`convert` runs in a fresh process that has built the PyTorch model; `load` and the session run in another.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from equiv.backends.program import Program
from equiv.backends.quantizer import KEEP, OnnxQuantizer, StoredWeight
from equiv.records.errors import CaseError
from equiv.records.spec import Spec
from equiv.records.tensors import AskedPrecision, Signature
from equiv.sessions import Session

__all__ = ["Backend", "NoOptions", "PortableSession", "Program"]


@dataclass(frozen=True)
class PortableSession:
    """How a device opens an artifact: it calls `open_session(artifact, signature, **settings)` of a module."""

    module: str
    """In `equiv.sessions`, or the name of one of `sources`."""
    settings: Mapping[str, Any]
    """Values that JSON can hold, and `Path`s: such a file is sent too, and the session gets its path there."""
    files: Sequence[Path]
    """The artifact, or all that is in it, and whatever it needs from beside it."""
    sources: Sequence[Path] = ()
    """Python files that the device can then import. They may import `equiv.sessions`, and nothing else of ours."""


class NoOptions(Spec):
    pass


OptionsT = TypeVar("OptionsT", bound=Spec)


class Backend(ABC, Generic[OptionsT]):
    """Raise `EquivError` for a failure that has a message of its own; the stage is added for you."""

    runtime: ClassVar[str]
    """What runs the model, for reports."""
    Options: ClassVar[type[Spec]] = NoOptions
    """The keys that this backend adds to its entry in a case file."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Import names of what it needs to run a model, the runtime first. Their versions go into results."""
    converter_packages: ClassVar[tuple[str, ...]] = ()
    """The same for what only `convert` needs, and a ready-made model does not."""
    install: ClassVar[str] = ""
    """The command that installs them."""
    precisions: ClassVar[tuple[AskedPrecision, ...]] = ("float32",)
    converts_onnx: ClassVar[bool] = False
    """Whether `convert` takes a program that has `write_onnx`."""
    has_dynamic_axes: ClassVar[bool] = True
    """False if `convert` must refuse a dynamic axis even for common layers. The contract suite then expects that."""
    is_worth_timing: ClassVar[bool] = True
    """False for an interpreter, whose speed says nothing of the runtime that it stands in for."""
    unoptimized: ClassVar[Mapping[str, Any] | None] = None
    """Options that turn graph optimisation off, for diagnosis."""
    quantizer: ClassVar[OnnxQuantizer | None] = None
    """What the diagnosis of a quantised model may try."""

    def __init__(self, options: OptionsT, precision: AskedPrecision = "float32") -> None:
        if getattr(options, KEEP, ()) and precision == "float32":
            choices = " or ".join(f"'precision: {name}'" for name in self.precisions if name != precision)
            raise CaseError(f"'{KEEP}' has no effect in float32; remove it, or write {choices}")
        self.options = options
        self.precision = precision

    @property
    def threads(self) -> int:
        """How many the runtime should use."""
        return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 1)

    @classmethod
    def unavailable(cls) -> str | None:
        """Why it cannot run here. Only an absent package or the wrong OS counts; a broken install must fail."""
        return cls.missing_packages()

    @classmethod
    def missing_packages(cls) -> str | None:
        """Why it cannot even prepare a model here, for a device to run."""
        return cls._lacking(cls.packages)

    @classmethod
    def missing_converter(cls) -> str | None:
        """Why it can take only ready-made models here."""
        return cls._lacking(cls.converter_packages)

    @classmethod
    def _lacking(cls, packages: Sequence[str]) -> str | None:
        missing = [package for package in packages if find_spec(package) is None]
        return f"{', '.join(missing)} not installed: {cls.install}" if missing else None

    def conversion_key(self) -> object:
        """All that `convert` depends on beside the program, the packages and this class's source, by its `repr`.

        Backends that give the same key, and inherit the same `convert`, share one conversion.
        None keeps it out of the cache.
        """
        return self.options, self.precision

    def converter_imports(self) -> Sequence[str]:
        """Slow modules that `convert` needs. They are imported once, and each conversion's process is forked then.

        List only modules that start no thread when they are imported.
        """
        return ()

    def runtime_imports(self) -> Sequence[str]:
        """The same for `load` and the session."""
        return [package for package in self.packages[:1] if package == "torch"]

    def alternatives(self) -> Sequence[Mapping[str, Any]]:
        """Changes of options worth trying after a mismatch."""
        return ()

    @abstractmethod
    def convert(self, program: Program, directory: Path) -> Path:
        """Write the converted model into this empty directory, which may later move, and return its path.

        Python warnings raised meanwhile become the result's converter notes.
        """

    @abstractmethod
    def load(self, artifact: Path, signature: Signature) -> Session:
        """Open what `convert` wrote, or a ready-made file. For the latter, `signature` is what the case expects."""

    def files_of(self, artifact: Path) -> Sequence[Path]:
        """All that ships: the artifact, or the files in it, and any weights beside it. Their sizes are added up."""
        return sorted(path for path in (artifact, *artifact.rglob("*")) if path.is_file())

    def portable_session(self, artifact: Path) -> PortableSession:
        """What `load` does, in a form that a device can be sent. A backend without this runs only here."""
        raise NotImplementedError

    def bug_script(self, signature: Signature) -> str | None:
        """Python source that does what `convert` and `load` do, for a bug report. It must not import `equiv`.

        It defines `convert_and_run(model, examples, inputs)`, which returns the converted model's outputs as a list
        of arrays. `inputs` is a tuple of tensors, and `examples` a list of one or two such tuples, as in `Program`.
        It runs in an empty folder, with `np` and `torch` imported. With None, a diagnosis offers no script.
        `equiv.backends.bug_scripts.standalone` gives the source of the module that converts.
        """
        return None

    def is_quantized(self, artifact: Path) -> bool:
        """Whether a ready-made model computes or stores anything in integers."""
        return False

    def stored_weights(self, artifact: Path) -> Sequence[StoredWeight]:
        """Of a quantised model. A backend that has this gets its layers ranked, by trying each weight in PyTorch."""
        raise NotImplementedError

    def has_float32_parts(self, artifact: Path) -> bool:
        """Whether a ready-made float16 model may keep some operators in float32, where they cannot overflow."""
        return True
