"""What to try when a model does not convert, load or run."""

from equiv.diagnose import variations
from equiv.diagnose.inquiry import Inquiry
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
        rerun = [v for v in variations.unoptimized(entry) if v.keeps_artifact and error.stage != "convert"]
        for variation in (*rerun, *variations.alternatives(entry)):
            if variations.try_out(inquiry, variation, stream):
                break
            trial.retire_runtime(entry)
    return None if inquiry.diagnosis == Diagnosis() else inquiry.diagnosis
