"""Running a failed check again with other options."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from equiv.backends.registry import create
from equiv.diagnose.inquiry import Inquiry
from equiv.records.errors import EquivError
from equiv.records.results import Cause, Diagnosis
from equiv.trial import Entry, Stream, streams


@dataclass(frozen=True)
class Variation:
    original: Entry
    changes: Mapping[str, Any]
    cause: Cause | None = None
    """What it shows if it passes."""

    def __str__(self) -> str:
        spelt = {key: value if isinstance(value, str) else json.dumps(value) for key, value in self.changes.items()}
        return " and ".join(f"`{key}: {value}`" for key, value in spelt.items())

    @property
    def entry(self) -> Entry:
        return Entry(self.original.name, self.original.target.model_copy(update=self.changes))

    @property
    def is_new(self) -> bool:
        before, after = (create(entry.name, entry.target) for entry in (self.original, self.entry))
        return (before.options, before.precision) != (after.options, after.precision)

    @property
    def keeps_artifact(self) -> bool:
        """Whether it changes only how the model is run."""
        before, after = (create(entry.name, entry.target).conversion_key() for entry in (self.original, self.entry))
        return before == after


def in_float32(entry: Entry) -> list[Variation]:
    return _worthwhile([Variation(entry, {"precision": "float32"}, "precision")])


def unoptimized(entry: Entry) -> list[Variation]:
    changes = create(entry.name, entry.target).unoptimized or {}
    merged = {key: _joined(entry.target.options.get(key), value) for key, value in changes.items()}
    return _worthwhile([Variation(entry, merged, "optimizer")])


def alternatives(entry: Entry) -> list[Variation]:
    return _worthwhile([Variation(entry, changes) for changes in create(entry.name, entry.target).alternatives()])


def _joined(own: Any, change: Any) -> Any:
    """A list of arguments adds to the case's own."""
    if own and isinstance(change, list):
        return list(dict.fromkeys([*([own] if isinstance(own, str) else own), *change]))
    return change


def _worthwhile(variations: list[Variation]) -> list[Variation]:
    return [v for v in variations if v.is_new and (v.keeps_artifact or not v.original.target.artifact)]


def try_out(inquiry: Inquiry, stream: Stream, variations: Iterable[Variation]) -> bool:
    """Whether one of them passes. The first that does becomes advice."""
    for variation in variations:
        with inquiry.attempt(f"No result with {variation}"):
            if _passes(inquiry, stream, variation):
                inquiry.add(Diagnosis(variation.cause, advice=(f"this schedule passes with {variation}",)))
                return True
            inquiry.note(f"It also differs with {variation}.")
    return False


def _passes(inquiry: Inquiry, stream: Stream, variation: Variation) -> bool:
    inquiry.check_clock()
    converted = inquiry.trial.convert(variation.original if variation.keeps_artifact else variation.entry)
    precision = variation.entry.target.precision
    if precision not in next(iter(stream.recording)).floors:  # The search calibrates only the entry's own.
        stream = inquiry.trial.with_reference(streams.record, stream.schedule, [precision])
    outcome = inquiry.trial.compare(variation.entry, converted, stream)
    if outcome.unjudged and not outcome.mismatched:
        raise EquivError(outcome.unjudged[0])
    return outcome.passed
