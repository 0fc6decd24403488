"""An application's results: how one is stored, and how far two are apart."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from rapidfuzz.distance import Hamming, Levenshtein

from equiv.compare.closeness import difference, relative_error
from equiv.records.application import RESULT, Edit
from equiv.records.tensors import Array, Arrays

LONGEST_ALIGNED = 50_000
"""Longer results are compared place by place, as aligning them takes time that grows with the square."""
SHOWN_CHARACTERS = 2000
SHOWN_EDITS = 60
CONTEXT_WORDS = 12
ARRAYS = ("tensor", "array", "bytes")


@dataclass(frozen=True)
class StoredResult:
    tree: Any
    """Plain values as they are. Any other is a mapping from its kind to its members, or to its place in `arrays`."""
    arrays: Sequence[Array] = ()

    def packed(self) -> Arrays:
        """As two tensors of bytes, which a golden can hold whatever the result's form."""
        text = json.dumps([self.tree, [(values.dtype.str, values.shape) for values in self.arrays]])
        data = b"".join(values.tobytes() for values in self.arrays)
        return {"json": np.frombuffer(text.encode(), np.uint8), "data": np.frombuffer(data, np.uint8)}

    @classmethod
    def unpack(cls, packed: Arrays) -> Self:
        tree, described = json.loads(packed["json"].tobytes())
        arrays, data, offset = [], packed["data"].tobytes(), 0
        for dtype, shape in described:
            arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        return cls(tree, arrays)

    def value(self, to_tensor: Callable[[Array], Any]) -> Any:
        """As the application gave it, but that a dataclass or a named tuple is a plain namespace."""

        def make(node: Any) -> Any:
            if not isinstance(node, dict):
                return node
            ((kind, content),) = node.items()
            if kind in ARRAYS:
                values = self.arrays[content].copy()
                return to_tensor(values) if kind == "tensor" else values.tobytes() if kind == "bytes" else values
            if kind in ("list", "tuple"):
                return (list if kind == "list" else tuple)(map(make, content))
            members = {key: make(member) for key, member in content}
            return members if kind == "dict" else SimpleNamespace(**members)

        return make(self.tree)

    @cached_property
    def exact(self) -> list[object]:
        """All but the values of its floats."""

        def part(leaf: Any) -> object:
            if isinstance(leaf, np.ndarray):
                return leaf.shape, None if _is_float(leaf) else leaf.astype(np.int64).tobytes()
            return float if _is_float(leaf) else leaf

        return [(keys, part(leaf)) for keys, leaf in self._leaves]

    @cached_property
    def words(self) -> list[str]:
        """The words of its texts, and its elements that are no floats."""
        found: list[str] = []
        for _, leaf in self._leaves:
            if isinstance(leaf, str):
                found += leaf.split()
            elif not _is_float(leaf):
                found += map(str, np.ravel(leaf).tolist())
        return found

    @cached_property
    def floats(self) -> Arrays:
        """By their keys. Those that differ only in their place in a list are joined."""
        groups: dict[str, list[Array]] = {}
        for keys, leaf in self._leaves:
            if _is_float(leaf):
                name = ".".join(key for key in keys if isinstance(key, str)) or RESULT
                groups.setdefault(name, []).append(np.asarray(leaf))
        return {
            name: group[0] if len(group) == 1 else np.concatenate([values.ravel() for values in group])
            for name, group in groups.items()
        }

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(values).any() for values in self.floats.values())

    def __str__(self) -> str:
        with np.printoptions(threshold=24, edgeitems=3, precision=5, linewidth=SHOWN_CHARACTERS):
            text = str(self.value(lambda values: values))
        return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]} ..."

    @cached_property
    def _leaves(self) -> list[tuple[tuple[str | int, ...], Any]]:
        def below(node: Any, keys: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
            if not isinstance(node, dict):
                yield keys, node
                return
            ((kind, content),) = node.items()
            if kind in ARRAYS:
                yield keys, self.arrays[content]
                return
            members = enumerate(content) if kind in ("list", "tuple") else sorted(content, key=lambda m: str(m[0]))
            for key, member in members:
                yield from below(member, (*keys, key))

        return list(below(self.tree, ()))


@dataclass(frozen=True)
class Distance:
    edits: int = 0
    """Words or elements to put in, take out or replace. It is at least 1 if anything but a float's value differs."""
    words: int = 0
    """How many were expected."""
    error: float = 0.0
    """The floats' greatest, as a share of their peak. After an edit they cannot be paired, and are left out."""
    snr: float | None = None

    @classmethod
    def between(cls, expected: StoredResult, actual: StoredResult) -> Self:
        if expected.exact != actual.exact:
            return cls(max(_metric(expected, actual).distance(expected.words, actual.words), 1), len(expected.words))
        pairs = [(values, actual.floats[name]) for name, values in expected.floats.items() if values.size]
        error = max((relative_error(*pair) for pair in pairs), default=0.0)
        return cls(0, len(expected.words), error, min((_snr(*pair) for pair in pairs), default=None))

    @property
    def rank(self) -> tuple[float, float]:
        """Greater is worse."""
        return self.edits / max(self.words, 1), self.error


def word_diff(expected: StoredResult, actual: StoredResult) -> tuple[Edit, ...]:
    if expected.words == actual.words:
        return ()
    edits = []
    runs = groupby(_metric(expected, actual).opcodes(expected.words, actual.words), lambda block: block.tag == "equal")
    for is_same, run in islice(runs, SHOWN_EDITS):
        blocks = list(run)
        old = expected.words[blocks[0].src_start : blocks[-1].src_end]
        new = actual.words[blocks[0].dest_start : blocks[-1].dest_end]
        if is_same:
            edits.append(Edit("same", _joined(old, CONTEXT_WORDS)))
        else:
            edits += [Edit("removed", _joined(old, SHOWN_EDITS)), Edit("added", _joined(new, SHOWN_EDITS))]
    return tuple(edit for edit in edits if edit.text)


def _joined(words: Sequence[str], at_each_end: int) -> str:
    shown = words if len(words) <= 2 * at_each_end else [*words[:at_each_end], "...", *words[-at_each_end:]]
    return " ".join(shown)[:SHOWN_CHARACTERS]


def _metric(expected: StoredResult, actual: StoredResult) -> Any:
    return Hamming if min(len(expected.words), len(actual.words)) > LONGEST_ALIGNED else Levenshtein


def _is_float(leaf: Any) -> bool:
    return leaf.dtype.kind in "fc" if isinstance(leaf, np.ndarray) else isinstance(leaf, float)


def _snr(expected: Array, actual: Array) -> float:
    noise = float(np.sum(np.abs(difference(expected, actual)) ** 2))
    signal = float(np.sum(np.abs(expected[np.isfinite(expected)]).astype(np.float64) ** 2))
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf
