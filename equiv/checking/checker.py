"""From a trial's outcomes to verdicts."""

import platform
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from equiv.backends.registry import backend_class, kind_of, versions
from equiv.case import EXPLORE, XFail, relative_name
from equiv.isolation.workers import runtime_worker
from equiv.records.errors import CaseError, EquivError, StageError
from equiv.records.results import Result
from equiv.trial import Baseline, Entry, Outcome, Stream, Trial
from equiv.trial.judging import check_names
from equiv.trial.streams import NotANumber
from equiv.trial.whole import compare_whole

PLATFORM = f"{platform.system().lower()}-{platform.machine().lower()}-py{sys.version_info[0]}.{sys.version_info[1]}"


@dataclass
class Checker:
    trial: Trial
    diagnose: bool = True
    examples: int | None = None
    """How many the search tries, if not what the case says."""
    search_seed: int | None = None
    reproducers: Path | None = None
    """Where the search writes them."""
    _announced: set[str] = field(default_factory=set, init=False)

    def warm_up(self, backends: Iterable[str]) -> None:
        """Let these backends' workers start, and import their runtimes, while the reference runs."""
        for entry in (Entry(name, self.trial.case.backends[name]) for name in backends):
            kind = kind_of(entry.name, entry.target)
            with suppress(EquivError):
                if not (entry.is_reference or backend_class(kind).unavailable()):
                    runtime_worker(kind, backend_class(kind).packages[:1])

    def check(self, backend: str, schedule: str) -> Result:
        started, case = time.perf_counter(), self.trial.case
        entry = Entry(backend, case.backends[backend])
        # Until it is shown to pass, it is an error.
        result = Result(case.name, backend, schedule, "error", precision=entry.target.precision, platform=PLATFORM)
        try:
            result = self._check(entry, result)
        except EquivError as error:
            result = _stopped(result, error)
        except OSError as error:  # Such as a full disk under the cache or a lock.
            result = _stopped(result, EquivError(f"cannot use {error.filename}: {error.strerror}"))
        if result.verdict != "pass" and result.stage in ("load", "run", "compare"):
            self.trial.retire_runtime(entry)
        if entry.target.xfail:
            result = _expecting(entry.target.xfail, result)
        line = case.line("backends", backend) if result.failed else None
        return replace(result, seconds=time.perf_counter() - started, line=line)

    def _check(self, entry: Entry, result: Result) -> Result:
        kind = kind_of(entry.name, entry.target)
        try:
            backend = backend_class(kind)
        except EquivError as error:
            raise StageError("load", str(error)) from None
        if reason := backend.unavailable():
            return replace(result, verdict="skipped", message=reason, runtime=backend.runtime)
        result = replace(result, runtime=backend.runtime, versions=versions(("torch", *backend.packages)))
        self.warm_up([entry.name])
        if result.schedule == EXPLORE:
            return self._search(entry, result)
        try:
            baseline = self.trial.baseline(result.schedule)
        except NotANumber as error:
            from equiv.diagnose import diagnose_nan

            schedule = self.trial.case.schedules[result.schedule]
            diagnosis = diagnose_nan(self.trial, schedule) if self.diagnose else None
            return replace(_stopped(result, error), diagnosis=diagnosis)
        update = "" if baseline.update in self._announced else baseline.update
        self._announced.add(update)
        result = replace(result, steps=baseline.stream.recording.steps, golden_update=update)
        return self._against(baseline, entry, result)

    def _against(self, baseline: Baseline, entry: Entry, result: Result) -> Result:
        stream, outcome = baseline.stream, baseline.outcome
        if outcome.mismatched and not entry.is_reference:
            message = "the reference moved: PyTorch no longer matches the golden, so see the `torch` item first"
            return replace(result, verdict="mismatch", stage="reference", message=message)
        try:
            check_names(self.trial.case, entry, stream.recording)
            if not entry.is_reference:
                converted = self.trial.convert(entry)
                result = replace(result, converter_notes=converted.notes)
                outcome = self.trial.compare(entry, converted, stream)
            if self.trial.case.whole and entry.name == "torch" and not outcome.mismatched:
                outcome += self.trial.with_reference(compare_whole, entry, stream)
        except EquivError as error:
            return self._diagnosed(_stopped(result, error), entry, stream, error)
        against = "the golden" if entry.is_reference and self.trial.settings.golden else "the reference"
        return self._diagnosed(_judged(result, outcome, against), entry, stream, outcome)

    def _search(self, entry: Entry, result: Result) -> Result:
        from equiv.explore import search  # Hypothesis is slow to import.

        if entry.is_reference:
            raise CaseError("the search holds a backend against the reference, so it needs one other than `torch`")
        converted = self.trial.convert(entry)
        check_names(self.trial.case, entry, self.trial.streams()[0].recording)
        found = search(self.trial, entry, converted, self.examples, self.search_seed, self.reproducers)
        reproducer = relative_name(found.reproducer, self.trial.case.root) if found.reproducer else None
        result = replace(result, converter_notes=converted.notes, reproducer=reproducer, steps=found.steps)
        result = _stopped(result, found.error) if found.error else _judged(result, found.outcome, "the reference")
        result = replace(result, message="\n".join(filter(None, [result.message, found.summary])))
        return self._diagnosed(result, entry, found.stream, found.error or found.outcome) if found.stream else result

    def _diagnosed(self, result: Result, entry: Entry, stream: Stream, cause: Outcome | EquivError) -> Result:
        failing = [tensor for tensor in result.tensors if not tensor.passed and tensor.role != "whole"]
        if not (self.diagnose and result.failed) or entry.is_reference or _is_expected(entry.target.xfail, result):
            return result
        from equiv.diagnose import diagnose_error, diagnose_mismatch  # A green run need not load it.

        if isinstance(cause, Outcome) and failing:
            return replace(result, diagnosis=diagnose_mismatch(self.trial, entry, stream, cause))
        if isinstance(cause, StageError) and cause.stage in ("convert", "load", "run"):
            return replace(result, diagnosis=diagnose_error(self.trial, entry, stream, cause))
        return result


def _stopped(result: Result, error: EquivError) -> Result:
    stage = error.stage if isinstance(error, StageError) else "reference"
    return replace(result, verdict="error", stage=stage, message=str(error))


def _judged(result: Result, outcome: Outcome, against: str) -> Result:
    result = replace(result, tensors=outcome.tensors, warnings=outcome.warnings)
    if failing := [tensor for tensor in outcome.tensors if not tensor.passed]:
        against = "one call on the whole signal" if all(tensor.role == "whole" for tensor in failing) else against
        first = min(failing, key=lambda tensor: tensor.first_bad_step or 0)
        headline = (
            f"{len(failing)} of {len(outcome.tensors)} tensors differ from {against}, "
            f"first '{first.name}' at step {first.first_bad_step}: {first.problem}"
        )
        return replace(result, verdict="mismatch", stage="compare", message="\n".join([headline, *outcome.remarks]))
    if outcome.unjudged:
        return replace(result, verdict="error", stage="reference", message="\n".join(outcome.unjudged))
    return replace(result, verdict="pass")


def _covers(xfail: XFail, result: Result) -> bool:
    return xfail.schedules is None or result.schedule in xfail.schedules


def _is_expected(xfail: XFail | None, result: Result) -> bool:
    return xfail is not None and _covers(xfail, result) and result.failed and result.stage == xfail.stage


def _expecting(xfail: XFail, result: Result) -> Result:
    if not _covers(xfail, result):
        return result
    if _is_expected(xfail, result):
        return replace(result, verdict="xfail", message=f"{xfail.reason}\n{result.message}")
    if result.failed:
        return replace(result, message=f"{result.message}\nThe case's xfail covers only the stage '{xfail.stage}'.")
    if result.passed and result.schedule != EXPLORE:
        message = f"unexpected pass: remove the xfail, or limit it with 'schedules'. Its reason: {xfail.reason}"
        return replace(result, verdict="error", stage=xfail.stage, message=message)
    return result
