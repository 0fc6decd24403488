"""Changes to an entry that were tried against what its user asks for, and which of them are worth offering."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from equiv.backends.entry import Entry
from equiv.case.document import dump_inline
from equiv.case.stream.recording import RecordedSchedule
from equiv.compare import ComparisonResult
from equiv.compare.loss import BUDGET_MARGIN_DB
from equiv.diagnose.quantized.gauges import changed_decisions
from equiv.diagnose.quantized.goal import (
    HEALTHY_DB,
    Quality,
    quality_of,
    stated_tolerances,
    tolerance_to_paste,
    with_goal,
)
from equiv.diagnose.quantized.ranking import Layer, Ranking
from equiv.diagnose.run import DiagnosisRun
from equiv.records.errors import StageError
from equiv.records.results import Diagnosis, size_text
from equiv.records.tolerance import Tolerance
from equiv.runner import CaseRunner
from equiv.runner.overflows import overflows
from equiv.runner.reference.recording import record
from equiv.runner.runtime import last_execution
from equiv.runner.sizes import size_of

Changes = Mapping[str, Any]

SPARE_LAYERS = (0, 1, 3)
"""What ranks the layers rounds a little differently, so a conversion may need this many more in float."""
WORTH_TRYING = 1.5
"""A remedy is not tried if it would be this many times as large as one that is known."""


@dataclass(frozen=True)
class Trial:
    change: str
    """What to write, or to do."""
    passes: bool
    figure: str
    size: int | None
    is_pasted: bool = True
    """If not, it was only imitated, and its size is an estimate."""

    def __str__(self) -> str:
        size = f"{'' if self.is_pasted else 'about '}{size_text(self.size)}" if self.size else ""
        return f"{', '.join(filter(None, [size, self.figure]))}: it passes with {self.change}"


class Aim(Protocol):
    """What a remedy has to reach."""

    @property
    def words(self) -> str: ...

    @property
    def size(self) -> int | None:
        """Of the entry as it is."""

    def attempt(self, changes: Changes) -> Trial:
        """With the real conversion, in the real runtime."""

    def rival(self) -> tuple[str, int] | None:
        """The name and size of the case's smallest other entry, on the same runtime, that reaches it."""

    def guesses(self, ranking: Ranking) -> Iterator[Sequence[Layer]]:
        """Layers that may reach it if they stay in float, the fewest first."""


@dataclass
class Tolerances:
    """The aim of an ordinary case: its tolerances on every schedule, or a healthy SNR where a budget is lacking."""

    runner: CaseRunner
    entry: Entry
    stream: RecordedSchedule
    watched: Collection[str]
    is_quantized: bool
    least_db: float = HEALTHY_DB
    """For the outputs that lack a budget."""

    @property
    def words(self) -> str:
        return f"{self.least_db:g} dB" if self.lacking else "its tolerance"

    @property
    def size(self) -> int | None:
        return size_of(self.runner, self.entry)

    @cached_property
    def lacking(self) -> dict[str, Tolerance]:
        recording = self.stream.recording
        stated, first = stated_tolerances(self.runner.case, self.entry, recording), next(iter(recording)).expected
        floats = [name for name in recording.outputs if first[name].dtype.kind in "fc" and name not in stated]
        lossy = [name for name in floats if self.is_quantized and name in self.watched]
        return dict.fromkeys(lossy, Tolerance(snr=self.least_db))

    @property
    def _tolerance(self) -> dict[str, Tolerance]:
        return self.entry.target.tolerance | self.lacking

    def quality(self, changes: Changes) -> Quality:
        """On the schedule that failed, by the measure that ranks the layers."""
        runner, changed = self.runner, self.entry.changed(**changes)
        converted = runner.convert(self._converted_as(changed))
        outcome = runner.compare(with_goal(runner.case, changed, self.stream.recording), converted, self.stream)
        return quality_of(outcome, self.watched)

    def attempt(self, changes: Changes) -> Trial:
        changed = self.entry.changed(**changes)
        converted = self._converted_as(changed)
        quality = self._on_every_schedule(changed, converted)
        figure, size = str(quality), size_of(self.runner, converted)
        if self.lacking and quality.meets_goal:
            measured = dict.fromkeys(self.lacking, min(quality.snr, HEALTHY_DB + BUDGET_MARGIN_DB))
            changes = {**changes, "tolerance": tolerance_to_paste(self.entry, measured)}
            if flips := changed_decisions(self.runner, changed, self.runner.convert(converted)):
                figure += f", but {flips}"
        return Trial(spelt(changes), quality.meets_goal, figure, size)

    def rival(self) -> tuple[str, int] | None:
        case = self.runner.case
        others = {name: Entry.of(case, name) for name in case.backends if name != self.entry.name}
        sizes = {name: size_of(self.runner, other) for name, other in others.items() if competes(other, self.entry)}
        for size, name in sorted((size, name) for name, size in sizes.items() if size):
            with suppress(StageError):  # Its own items report that.
                if self._on_every_schedule(others[name], others[name]).meets_goal:
                    return name, size
        return None

    def guesses(self, ranking: Ranking) -> Iterator[Sequence[Layer]]:
        ranked = ranking.layers
        if len(ranking.remedy) > 1 and not self.is_quantized:  # Its floors may ask for less than the ranking did.
            yield ranked[:1]
        others = [layer for layer in ranked if layer not in ranking.remedy][:-1]  # One stays as it is.
        if 0 < len(ranking.remedy) < len(ranked):
            yield from ([*ranking.remedy, *others[:spare]] for spare in SPARE_LAYERS if spare <= len(others))

    def _converted_as(self, changed: Entry) -> Entry:
        """The entry itself, if only the way to run it has changed."""
        is_same = changed.create().conversion_key() == self.entry.create().conversion_key()
        return self.entry if is_same and changed.target.precision == self.entry.target.precision else changed

    def _on_every_schedule(self, entry: Entry, converted_as: Entry) -> Quality:
        others = [stream for stream in self.runner.streams() if stream.schedule != self.stream.schedule]
        qualities = []
        for stream in (self.stream, *others):
            qualities.append(quality_of(self._compare(entry, converted_as, stream), self.watched))
            if not qualities[-1].meets_goal or self._hides_an_overflow(entry, stream):
                return qualities[-1]._replace(meets_goal=False)
        return min(qualities)

    def _compare(self, entry: Entry, converted_as: Entry, stream: RecordedSchedule) -> ComparisonResult:
        converted = self.runner.convert(converted_as)
        precision = entry.target.float_precision
        if precision not in next(iter(stream.recording)).floors:  # The search calibrates only the entry's own.
            stream = self.runner.run(record, stream.schedule, [precision])
        outcome = self.runner.compare(entry.changed(tolerance=self._tolerance), converted, stream)
        accepted = self.entry.accepted_in(self.runner.case)
        return replace(outcome, weaknesses=tuple(w for w in outcome.weaknesses if w.finding.code not in accepted))

    def _hides_an_overflow(self, entry: Entry, stream: RecordedSchedule) -> bool:
        if entry.target.precision != "float16" or "overflow" in entry.accepted_in(self.runner.case):
            return False
        is_wider = self.runner.run(last_execution, entry).computed_in != "float16"
        return is_wider and bool(overflows(self.runner, entry.changed(tolerance=self._tolerance), stream))


def competes(other: Entry, entry: Entry) -> bool:
    """Whether it could be shipped in the entry's place, and may be smaller than a remedy."""
    is_narrow = other.target.precision != "float32" or bool(other.target.artifact)
    return is_narrow and (other.kind, other.device) == (entry.kind, entry.device)


@dataclass
class Remedies:
    run: DiagnosisRun
    aim: Aim
    _passing: list[Trial] = field(default_factory=list)
    _has_dropped_any: bool = False

    @cached_property
    def _rival(self) -> tuple[str, int] | None:
        with self.run.attempt("Cannot hold the case's other variants against it"):
            return self.aim.rival()
        return None

    def add(self, trial: Trial) -> None:
        if trial.passes:
            self._passing.append(trial)
        else:
            self.run.note(f"It misses {self.aim.words} also with {trial.change}: {trial.figure}.")

    def size_with(self, layers: Sequence[Layer]) -> int | None:
        """An estimate."""
        size = self.aim.size
        return size and size + sum(layer.added_bytes for layer in layers)

    def is_worth_trying(self, size: int | None) -> bool:
        if not size:
            return True
        is_outdone = any(trial.size and trial.size * WORTH_TRYING < size for trial in self._passing)
        return not (self._is_beaten(size) or is_outdone)

    def offer(self) -> None:
        """The smallest first."""
        trials = sorted(self._passing, key=lambda trial: trial.size or 0)
        self.run.add(Diagnosis(advice=tuple(str(trial) for trial in trials if not self._is_beaten(trial.size))))
        if self._has_dropped_any and (rival := self._rival):
            self.run.note(
                f"'{rival[0]}' reaches {self.aim.words} at {size_text(rival[1])}, so nothing larger is offered."
            )

    def _is_beaten(self, size: int | None) -> bool:
        is_beaten = bool(size and self._rival and self._rival[1] < size)
        self._has_dropped_any |= is_beaten
        return is_beaten


def spelt(changes: Changes) -> str:
    return " and ".join(f"`{key}: {dump_inline(value)}`" for key, value in changes.items())
