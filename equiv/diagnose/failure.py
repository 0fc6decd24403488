"""What to try when a model does not convert, load or run."""

from dataclasses import replace

from equiv.diagnose.inquiry import Inquiry, gist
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
    found = inquiry.diagnosis
    if found.notes:  # Something else went wrong in the runtime, which the check itself may never have reached.
        trial.retire_runtime(entry)
    news = tuple(note for note in found.notes if gist(error) not in note)
    return replace(found, notes=news) if news or found.advice else None
