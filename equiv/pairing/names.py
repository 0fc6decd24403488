"""The one map between the case's names for tensors and a graph's."""

import keyword
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from equiv.backends import Session
from equiv.backends.named import NamedBackend
from equiv.case import Case, Target
from equiv.case.document import Keys
from equiv.compare import matches
from equiv.records.errors import suggest
from equiv.records.tensors import Port, Signature, next_name


@dataclass(frozen=True)
class NameMap:
    signature: Signature
    """Under the graph's names."""
    inputs: Mapping[str, str]
    """From the case's names, or an adapter's, to the graph's."""
    outputs: Mapping[str, str]

    @classmethod
    def for_export(cls, inputs: Sequence[Port], outputs: Sequence[Port]) -> Self:
        """For a graph that is converted here, whose names we choose."""
        safe = _identifiers(port.name for port in (*inputs, *outputs))
        input_names = dict(zip((port.name for port in inputs), safe[: len(inputs)], strict=True))
        output_names = dict(zip((port.name for port in outputs), safe[len(inputs) :], strict=True))
        return cls._of(inputs, outputs, input_names, output_names)

    @classmethod
    def for_artifact(cls, inputs: Sequence[Port], outputs: Sequence[Port], stated: Mapping[str, str]) -> Self:
        """For a ready-made graph, which has the case's names but for those that its entry states."""
        # Renaming a state renames its next value too, unless that is stated as well.
        renamed = {next_name(ours): next_name(theirs) for ours, theirs in stated.items()} | dict(stated)
        input_names = {port.name: renamed.get(port.name, port.name) for port in inputs}
        output_names = {port.name: renamed.get(port.name, port.name) for port in outputs}
        # An adapter may use stated names that no port has.
        return cls._of(inputs, outputs, {**stated, **input_names}, {**stated, **output_names})

    @classmethod
    def _of(
        cls, inputs: Sequence[Port], outputs: Sequence[Port], input_names: dict[str, str], output_names: dict[str, str]
    ) -> Self:
        signature = Signature(
            tuple(replace(port, name=input_names[port.name]) for port in inputs),
            tuple(replace(port, name=output_names[port.name]) for port in outputs),
        )
        return cls(signature, input_names, output_names)

    def graph_input(self, name: str) -> str:
        return self.inputs.get(name, name)

    def case_output(self, name: str) -> str:
        """A result that the case has no name for keeps the graph's, so that it can be reported."""
        return self._case_outputs.get(name, name)

    @cached_property
    def _case_outputs(self) -> dict[str, str]:
        return {theirs: ours for ours, theirs in self.outputs.items()}

    def check(self, case: Case, entry: NamedBackend, session: Session, results: Collection[str]) -> None:
        """Refuse a name under `names` or `ignore` that neither side has. `results` are the reference's."""
        keys = ("backends", entry.name)
        theirs = [*session.inputs, *session.outputs]
        for name, stated in entry.target.names.items():
            if stated not in theirs:
                problem = f"the artifact has no '{stated}'; it has {', '.join(theirs)}"
                raise case.mistake((*keys, "names", name), f"{problem}. Write 'case name: artifact name'")
        known = [*case.inputs, *results, *theirs, *self.inputs, *self.outputs]
        require_matches(case, (*keys, "ignore"), entry.target.ignore, known)


def is_ignored(target: Target, name: str) -> bool:
    return any(matches(pattern, name) for pattern in target.ignore)


def require_matches(case: Case, keys: Keys, patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            raise case.mistake((*keys, pattern), f"this matches no tensor. {suggest(pattern, names)}")


def _identifiers(names: Iterable[str]) -> list[str]:
    """Distinct names that every converter takes as they are."""
    taken: dict[str, None] = {}
    for name in names:
        safe = re.sub(r"\W", "_", name, flags=re.ASCII)
        safe = safe if safe[0].isalpha() else f"t{safe}"
        while safe in taken or keyword.iskeyword(safe) or re.fullmatch(r"(in|out)\d+", safe):
            safe += "_"
        taken[safe] = None
    return list(taken)
