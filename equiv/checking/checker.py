"""One backend on one schedule, from the case to its result."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from equiv import workers
from equiv.backends.named import TORCH, NamedBackend
from equiv.backends.registry import backend_class, versions
from equiv.case import EXPLORE, file_stem, relative_name
from equiv.checking import verdicts
from equiv.checking.caveats import with_caveats
from equiv.checking.checked import Checked
from equiv.compare import ComparisonResult
from equiv.jobs.reference.goldens import ReferenceRun
from equiv.jobs.reference.whole import compare_whole
from equiv.pairing.tolerances import check_tensor_names
from equiv.records.errors import CaseError, EquivError, GoldenNeedsUpdate, NotANumber, StageError
from equiv.records.platforms import PLATFORM
from equiv.records.results import Diagnosis, Result
from equiv.runner import CaseRunner
from equiv.runner.workers import runtime_imports

MOVED = (
    "not run: the reference (the original model) no longer gives the outputs stored in its golden. "
    "See the `torch` item first."
)
# It names no file, and no failure repeats it, so that a run's summary says it once.
OLDER_FORMAT = "the golden has an older format. It still works, and `--equiv-update` would tighten its tolerances."


@dataclass
class Checker:
    runner: CaseRunner
    diagnose: bool = True
    examples: int | None = None
    """How many the search tries, if not what the case says."""
    search_seed: int | None = None
    reproducers: Path | None = None
    """Where the search writes them, and a diagnosis its script."""
    update_command: str = ""
    """What a message offers for writing this case's goldens."""
    _announced: set[str] = field(default_factory=set, init=False)

    def check(self, backend: str, schedule: str) -> Result:
        started, case = time.perf_counter(), self.runner.case
        entry = NamedBackend.of(case, backend)
        # Until it is shown to pass, it is an error.
        blank = Result(case.name, backend, schedule, "error", precision=entry.target.precision, platform=PLATFORM)
        checked = with_caveats(self.runner, entry, self._check(entry, blank))
        result = checked.result
        if entry.target.xfail:
            result = verdicts.under_xfail(result, entry.target.xfail, checked.cause)
        if result.failed and self.diagnose:
            result = replace(result, diagnosis=self._diagnosis(entry, checked, time.perf_counter() - started))
        if checked.result.stage in ("load", "run", "compare"):
            self.runner.retire_runtime()
        line = case.line("backends", backend) if result.failed else None
        return replace(result, seconds=time.perf_counter() - started, line=line)

    def _check(self, entry: NamedBackend, result: Result) -> Checked:
        try:
            backend = backend_class(entry.kind)
        except EquivError as error:
            return Checked.stopped(result, StageError("load", str(error)))
        is_file = entry.is_reference and self.runner.case.model.is_onnx
        result = replace(result, runtime="ONNX Runtime, with no optimisation" if is_file else backend.runtime)
        result = replace(result, device=entry.device or "")
        if reason := entry.reason_to_skip(self.runner.case, self.runner.settings.devices):
            return Checked(replace(result, verdict="skipped", message=reason))
        result = replace(result, versions=versions(("torch", *entry.packages)))
        try:
            if entry.device:
                facts = self.runner.device_facts(entry)
                result = replace(result, platform=facts.platform, versions=result.versions | facts.versions)
            elif not entry.is_reference:
                workers.prepare(runtime_imports(entry))  # They go on while the reference runs.
            return self._search(entry, result) if result.schedule == EXPLORE else self._run_schedule(entry, result)
        except GoldenNeedsUpdate as error:
            return Checked(self._with_update_command(verdicts.stopped(result, error), "To write it"), error)
        except EquivError as error:
            return Checked.stopped(result, error)
        except OSError as error:  # Such as a full disk under a lock.
            return Checked.stopped(result, EquivError(f"cannot use {error.filename}: {error.strerror}"))

    def _run_schedule(self, entry: NamedBackend, result: Result) -> Checked:
        reference_run = self.runner.reference_run(result.schedule)
        stream = reference_run.stream
        update = "" if reference_run.update in self._announced else reference_run.update
        self._announced.add(update)
        result = replace(result, steps=stream.recording.steps, golden_update=update)
        if reference_run.has_moved and not entry.is_reference:
            return Checked(replace(result, verdict="mismatch", stage="reference", message=MOVED))
        try:
            check_tensor_names(self.runner.case, entry, stream.recording)
            if entry.is_reference:
                outcome = reference_run.outcome
            else:
                converted = self.runner.convert(entry)
                result = replace(result, converter_notes=converted.notes, warnings=converted.warnings)
                outcome = self.runner.compare(entry, converted, stream)
            if self.runner.case.whole and entry.name == TORCH and outcome.verdict != "mismatch":
                outcome += self.runner.with_reference(compare_whole, stream)
        except EquivError as error:
            return Checked.stopped(result, error, stream)
        if reference_run.is_of_older_format and outcome.verdict == "pass":
            outcome += ComparisonResult(warnings=(OLDER_FORMAT,))
        return Checked(self._judged(result, outcome, entry, reference_run), outcome, stream)

    def _judged(self, result: Result, outcome: ComparisonResult, entry: NamedBackend, run: ReferenceRun) -> Result:
        if not (entry.is_reference and self.runner.settings.golden):
            return verdicts.judged(result, outcome, "the reference")
        result = verdicts.judged(result, outcome, "the golden")
        if run.has_moved:
            return self._with_update_command(result, "If you meant to change the model, update the golden")
        return result

    def _with_update_command(self, result: Result, lead: str) -> Result:
        if not self.update_command:
            return result
        return replace(result, message=f"{result.message}\n{lead}: {self.update_command}")

    def _search(self, entry: NamedBackend, result: Result) -> Checked:
        from equiv.explore import search  # Hypothesis is slow to import.

        if entry.is_reference:
            raise CaseError("'explore' compares a converted model with the original; name a backend other than `torch`")
        case, converted = self.runner.case, self.runner.convert(entry)
        check_tensor_names(case, entry, self.runner.streams()[0].recording)
        found = search(self.runner, entry, converted, self.examples, self.search_seed, self.reproducers)
        result = replace(
            result,
            converter_notes=converted.notes,
            warnings=converted.warnings,
            reproducer=relative_name(found.reproducer, case.root) if found.reproducer else None,
            steps=found.steps,
        )
        if found.error:
            result = verdicts.stopped(result, found.error)
        else:
            result = verdicts.judged(result, found.outcome, "the reference")
        message = "\n".join(filter(None, [result.message, found.summary]))
        return Checked(replace(result, message=message), found.error or found.outcome, found.stream)

    def _diagnosis(self, entry: NamedBackend, checked: Checked, seconds: float) -> Diagnosis | None:
        from equiv import diagnose  # A green run need not load it.

        cause, stream = checked.cause, checked.stream
        schedule = self.runner.case.schedules.get(checked.result.schedule)
        if isinstance(cause, NotANumber) and schedule:
            return diagnose.diagnose_nan(self.runner, schedule)
        if stream is None:
            return None
        if isinstance(cause, ComparisonResult) and {tensor.role for tensor in cause.failing} == {"whole"}:
            return diagnose.diagnose_whole(self.runner, stream, cause)
        if entry.is_reference:
            return None
        if isinstance(cause, ComparisonResult) and checked.is_quantization_loss:
            from equiv.quantized import diagnose_loss

            return diagnose_loss(self.runner, entry, stream, cause)
        if isinstance(cause, ComparisonResult) and cause.failing:
            return diagnose.diagnose_mismatch(self.runner, entry, stream, cause, self._script_path(checked.result))
        if isinstance(cause, StageError) and cause.stage in ("convert", "load", "run"):
            return diagnose.diagnose_error(self.runner, entry, stream, cause, seconds)
        return None

    def _script_path(self, result: Result) -> Path | None:
        if self.reproducers is None:
            return None
        return self.reproducers / f"bug-{file_stem(result.case, result.backend, result.schedule)}.py"
