"""Setting up a comparison by a case's rules, and what comes of it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from equiv.backends.registry import kind_of
from equiv.case import Case, Target
from equiv.case.document import Keys
from equiv.compare import Comparison, matches, resolve
from equiv.records.errors import suggest
from equiv.records.results import Role, TensorResult
from equiv.stream.recording import Recording


@dataclass(frozen=True)
class Entry:
    """One of a case's backends, or a variation of it."""

    name: str
    target: Target

    @property
    def is_reference(self) -> bool:
        return kind_of(self.name, self.target) == "torch" and self.target.is_plain


@dataclass(frozen=True)
class Outcome:
    tensors: tuple[TensorResult, ...] = ()
    warnings: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()
    """Why some tensors had no usable tolerance."""
    remarks: tuple[str, ...] = ()
    """What the reader of a mismatch should know."""

    @classmethod
    def of(cls, comparison: Comparison, *remarks: str) -> "Outcome":
        return cls(comparison.tensors(), comparison.warnings(), comparison.unjudged(), remarks)

    @property
    def mismatched(self) -> bool:
        return any(not tensor.passed for tensor in self.tensors)

    @property
    def passed(self) -> bool:
        return not (self.mismatched or self.unjudged)

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.tensors + other.tensors,
            tuple(dict.fromkeys(self.warnings + other.warnings)),
            tuple(dict.fromkeys(self.unjudged + other.unjudged)),
            self.remarks + other.remarks,
        )


def roles_of(outputs: Iterable[str], state: Iterable[str]) -> dict[str, Role]:
    return {**dict.fromkeys(outputs, "output"), **dict.fromkeys(state, "state")}


def is_ignored(target: Target, name: str) -> bool:
    return any(matches(pattern, name) for pattern in target.ignore)


def comparison_for(case: Case, entry: Entry, roles: Mapping[str, Role], steps: int) -> Comparison:
    target = entry.target
    compared = {name: role for name, role in roles.items() if not is_ignored(target, name)}
    if not compared:
        raise case.mistake(("backends", entry.name, "ignore"), "this leaves nothing to compare; ignore less")
    tolerances = resolve(compared, case.tolerance, target.tolerance)
    return Comparison(compared, tolerances, target.precision, steps, case.valid, case.allow_nan)


def check_names(case: Case, entry: Entry, recording: Recording) -> None:
    """Only a call to the model tells its tensors' names, so these cannot be checked with the rest of the case."""
    names = [*recording.outputs, *recording.state]
    require_matches(case, ("tolerance",), case.tolerance, names)
    require_matches(case, ("backends", entry.name, "tolerance"), entry.target.tolerance, names)
    for name, valid in case.valid.items():
        for keys, word, choices in (((name,), name, names), ((name, "length"), valid.length, [*names, *case.inputs])):
            if word not in choices:
                raise case.mistake(("valid", *keys), f"there is no tensor '{word}'. {suggest(word, choices)}")


def require_matches(case: Case, keys: Keys, patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            raise case.mistake((*keys, pattern), f"this matches no tensor. {suggest(pattern, names)}")
