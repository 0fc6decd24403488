"""Why a backend's results differ, and where."""

from functools import cache, partial

from equiv.diagnose import jobs, variations
from equiv.diagnose.inquiry import Inquiry
from equiv.diagnose.place import place_in_conversion, place_in_variant
from equiv.records.errors import EquivError
from equiv.records.results import Diagnosis
from equiv.trial import Entry, Outcome, Stream, Trial, conversion

UNPAIRED = ("missing", "the reference has no such tensor")


def diagnose_mismatch(trial: Trial, entry: Entry, stream: Stream, outcome: Outcome) -> Diagnosis | None:
    if all(tensor.passed or tensor.problem.startswith(UNPAIRED) for tensor in outcome.tensors):
        return None  # The fault is in the names, and the message shows them.
    inquiry, target = Inquiry(trial), entry.target
    plan = cache(lambda: inquiry.trial.with_reference(conversion.plan, entry, trial.streams(), False))
    step = _first_bad_step(outcome)
    steps, in_variant = range(step + 1), False

    with inquiry.attempt("Cannot tell a wrong step from drift"):
        steps = _rerun_on_reference_state(inquiry, entry, stream, step)
    inquiry.limit(getattr(trial.convert(entry), "seconds", 0.0) + inquiry.elapsed)

    if not target.artifact and (target.model or target.adapter or (target.left, target.right) != (None, None)):
        with inquiry.attempt("Could not run this backend's model in PyTorch"):
            in_variant = inquiry.trial.with_reference(jobs.differs_in_pytorch, entry, plan(), stream)
    if in_variant:
        inquiry.note("This backend's model, adapter or context already differs in PyTorch, before any conversion.")

    passes = partial(variations.try_out, inquiry, stream=stream)
    explained = in_variant or any(map(passes, [*variations.in_float32(entry), *variations.unoptimized(entry)]))

    with inquiry.attempt("Cannot tell the module"):
        inquiry.check_clock()
        if target.artifact:
            raise EquivError("nothing links the tensors inside a ready-made artifact to the reference's modules")
        inquiry.trial.with_reference(jobs.require_python, target.model or trial.case.model)
        (place_in_variant if in_variant else place_in_conversion)(inquiry, entry, plan(), stream, steps)

    if not explained:
        any(map(passes, variations.alternatives(entry)))
    return inquiry.diagnosis


def _first_bad_step(outcome: Outcome) -> int:
    return min(tensor.first_bad_step or 0 for tensor in outcome.tensors if not tensor.passed)


def _rerun_on_reference_state(inquiry: Inquiry, entry: Entry, stream: Stream, step: int) -> range:
    """Tell `step` from `drift`. Returns the steps that show the fault, at the last of them."""
    trial = inquiry.trial
    if step and (entry.target.state or trial.with_reference(jobs.hides_state, stream, step)):
        raise EquivError("the reference hides its state, so the backend cannot be given it")
    if step and stream.recording.state:
        forced = trial.compare(entry, trial.convert(entry), stream, own_state=False)
        if not forced.mismatched:
            inquiry.add(Diagnosis("drift"))
            return range(step, step + 1)
        step = _first_bad_step(forced)
    inquiry.add(Diagnosis("step"))
    return range(step, step + 1)
