"""What the backends that quantise or halve a model share, and how one tells a diagnosis what is worth trying."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from equiv.case.schema import OneOrMore
from equiv.records.errors import CaseError, suggest
from equiv.records.tensors import Array
from equiv.records.tolerance import matches

NOTHING_QUANTIZED = "int8 was asked for, and the quantiser found nothing to quantise; use `precision: float32`"
KEEP = "keep_float32"
"""A backend whose options have this key is tried with the costliest layers in it."""
FORWARD = "forward"

KeptModules = Annotated[tuple[str, ...], OneOrMore]
"""The type of that option."""


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def covers(pattern: str, name: str) -> bool:
    """Whether the pattern matches this module or method, or a module that it lies in."""
    parts = name.split(".")
    return bool(name) and any(matches(pattern, ".".join(parts[: end + 1])) for end in range(len(parts)))


def require_matches(patterns: Iterable[str], names: Collection[str], noun: str) -> None:
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            raise CaseError(f"{KEEP}: there is no {noun} '{pattern}'. {suggest(pattern, names)}")


@dataclass(frozen=True)
class StoredWeight:
    """A weight of a ready-made file that has two axes or more."""

    name: str
    values: Array
    """As the runtime unpacks it."""
    saved_bytes: int
    """By its compression, if it has any."""


@dataclass(frozen=True)
class OnnxQuantizer:
    """A backend that has one runs ONNX files, whose layers can be ranked, and quantises a model to such a file."""

    option: str
    """The option that holds the quantiser's settings."""
    per_channel: Mapping[str, Any]
    """Settings that give each channel of a weight a scale of its own."""
    unsigned: Mapping[str, Any]
    """Settings whose products cannot saturate."""
    exclusions: str
    """The setting that lists nodes to leave in float, for those that belong to no module."""
    exact_products: Mapping[str, Mapping[str, Any]]
    """Entries to add to its options, with which the runtime multiplies any file's integers without saturation."""
    plain_export: Mapping[str, Any]
    """Options for a quick export in float, whose weights are compared with a ready-made file's."""
