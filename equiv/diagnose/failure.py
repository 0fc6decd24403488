"""What to try when a model does not convert, load or run."""

from equiv.diagnose.inquiry import Inquiry
from equiv.diagnose.variations import alternatives, try_out, unoptimized
from equiv.records.errors import StageError
from equiv.records.results import Diagnosis
from equiv.trial import Entry, Stream, Trial


def diagnose_error(trial: Trial, entry: Entry, stream: Stream, error: StageError) -> Diagnosis | None:
    if error.message.startswith("timed out"):
        return None  # Another try might wait as long again.
    inquiry = Inquiry(trial)
    inquiry.limit(0)
    with inquiry.attempt("Could not try other options"):
        # Turning optimisation off seldom cures an error, so it is tried only where it needs no conversion.
        rerun = [v for v in unoptimized(entry) if v.keeps_artifact and error.stage != "convert"]
        try_out(inquiry, stream, [*rerun, *alternatives(entry)])
    if inquiry.diagnosis == Diagnosis():
        return None
    trial.retire_runtime(entry)  # The checker keeps a runtime that the check itself never reached.
    return inquiry.diagnosis
