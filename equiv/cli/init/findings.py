"""What goes to the worker that studies a model, and what comes back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equiv.case import Tensor

Nest = Any
"""A `Tensor`, or tuples, lists and dicts of them."""


@dataclass(frozen=True)
class Hints:
    inputs: dict[str, Tensor]
    state: dict[str, Tensor]
    chunks: tuple[int, ...]
    """Sizes of a step to try, in order."""
    onnx: Path | None = None
    """A file that declares shapes."""


@dataclass(frozen=True)
class Findings:
    inputs: dict[str, Tensor]
    state: dict[str, Nest] | str
    """By argument, with None for what starts as None, or the name of the model's method that makes it."""
    sizes: dict[str, int]
    reset: str | None
    outputs: tuple[str | None, ...]
    """The key or field of each, if it has one."""
    chunk: int | None
    """None if no input has a time axis."""
    ragged: tuple[int, ...]
    """Uneven chunks that the model takes, if any."""
    operations: frozenset[str]
    """The torch functions that a step calls, by name."""
