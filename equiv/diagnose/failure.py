"""Where a model that does not convert, load or run goes wrong, and what to try."""

from dataclasses import replace

from equiv.backends.named import NamedBackend
from equiv.diagnose.refusals import place_error
from equiv.diagnose.run import DiagnosisRun
from equiv.diagnose.variations import alternatives, try_out, unoptimized
from equiv.records.errors import CaseError, DeviceError, Killed, StageError, TimedOut
from equiv.records.results import Diagnosis
from equiv.runner import CaseRunner
from equiv.stream.recording import RecordedSchedule
from equiv.usercode import first_line


def diagnose_error(
    runner: CaseRunner, entry: NamedBackend, stream: RecordedSchedule, error: StageError, seconds: float = 0.0
) -> Diagnosis | None:
    """`seconds` is what the check took."""
    if isinstance(error, TimedOut | CaseError | DeviceError):
        return None  # Another try might wait as long again, and no option mends a mistake or a device.
    run = DiagnosisRun(runner)
    run.limit(seconds)
    with run.attempt("Could not try other options"):
        # Turning optimisation off seldom cures an error, so it is tried only where it needs no conversion.
        rerun = [v for v in unoptimized(entry) if v.keeps_artifact and error.stage != "convert"]
        try_out(run, stream, [*rerun, *alternatives(entry)])
    if run.diagnosis.notes:  # Something else went wrong in the runtime, which the check itself may never have reached.
        runner.retire_runtime()
    news = tuple(note for note in run.diagnosis.notes if first_line(error) not in note)
    run.diagnosis = replace(run.diagnosis, notes=news)
    if not (entry.target.artifact or isinstance(error, Killed)):
        with run.attempt("Cannot tell the line"):
            # The entry's other schedules usually stop at the same error.
            run.add(runner.once(("error", entry.name, error.message), lambda: place_error(run, entry, stream, error)))
        runner.retire_converter()
        runner.retire_runtime()
    return None if run.diagnosis == Diagnosis() else run.diagnosis
