"""What to try when a model does not convert, load or run."""

from dataclasses import replace

from equiv.backends.named import NamedBackend
from equiv.diagnose.run import DiagnosisRun
from equiv.diagnose.variations import alternatives, try_out, unoptimized
from equiv.records.errors import CaseError, DeviceError, StageError, TimedOut
from equiv.records.results import Diagnosis
from equiv.runner import CaseRunner
from equiv.stream.recording import RecordedSchedule
from equiv.usercode import first_line


def diagnose_error(
    runner: CaseRunner, entry: NamedBackend, stream: RecordedSchedule, error: StageError
) -> Diagnosis | None:
    if isinstance(error, TimedOut | CaseError | DeviceError):
        return None  # Another try might wait as long again, and no option mends a mistake or a device.
    run = DiagnosisRun(runner)
    run.limit(0)
    with run.attempt("Could not try other options"):
        # Turning optimisation off seldom cures an error, so it is tried only where it needs no conversion.
        rerun = [v for v in unoptimized(entry) if v.keeps_artifact and error.stage != "convert"]
        try_out(run, stream, [*rerun, *alternatives(entry)])
    found = run.diagnosis
    if found.notes:  # Something else went wrong in the runtime, which the check itself may never have reached.
        runner.retire_runtime()
    news = tuple(note for note in found.notes if first_line(error) not in note)
    return replace(found, notes=news) if news or found.advice else None
