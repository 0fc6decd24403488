"""What every loaded model provides."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from equiv.records.arithmetic import Arithmetic
from equiv.records.tensors import Arrays


@dataclass(frozen=True)
class Execution:
    """What really ran, which need not be what was asked for. A text is empty where the runtime does not say."""

    computed_in: str = ""
    """The type that results were held in between operators: a precision, or several joined by "and"."""
    provider: str = ""
    """The execution providers or compute units that ran any of the model."""
    arithmetic: Arithmetic = "ieee"


MIXED = "float16 and float32"


@dataclass(frozen=True)
class Declared:
    """What a loaded model says about one of its inputs; None where it does not say."""

    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None


class Session(ABC):
    """A loaded model.

    One that this backend converted goes by the signature's names, and may lack an input that it never reads.
    A ready-made one goes by its own names or, if the format has none worth the name, takes the signature's by position.
    """

    inputs: Mapping[str, Declared]
    outputs: Sequence[str]

    @abstractmethod
    def run(self, feed: Arrays) -> Arrays:
        """One step. `feed` holds exactly `inputs`, in their declared types. The results must outlive the next call."""

    def reset(self) -> None:  # noqa: B027
        """Forget whatever is kept between calls. Called before every stream."""

    def execution(self) -> Execution:
        """Asked only after the first step."""
        return Execution()


def is_arm() -> bool:
    return platform.machine().lower().startswith(("arm", "aarch"))
