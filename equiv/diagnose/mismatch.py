"""Why a backend's results differ, and where."""

from equiv.diagnose import jobs
from equiv.diagnose.inquiry import Inquiry
from equiv.diagnose.place import place_in_conversion, place_in_variant
from equiv.diagnose.variations import alternatives, in_float32, try_out, unoptimized
from equiv.records.errors import EquivError
from equiv.records.results import Diagnosis, TensorResult
from equiv.trial import Entry, Outcome, Stream, Trial, conversion

UNPAIRED = ("missing", "the reference has no such tensor")


def diagnose_mismatch(trial: Trial, entry: Entry, stream: Stream, outcome: Outcome) -> Diagnosis | None:
    if all(tensor.problem.startswith(UNPAIRED) for tensor in _failing(outcome)):
        return None  # The fault is in the names, and the message shows them.
    inquiry = Inquiry(trial)
    with inquiry.attempt("The diagnosis stopped"):
        _investigate(inquiry, entry, stream, outcome)
    return inquiry.diagnosis


def _investigate(inquiry: Inquiry, entry: Entry, stream: Stream, outcome: Outcome) -> None:
    trial, target = inquiry.trial, entry.target
    steps = range(_first_bad_step(outcome) + 1)
    with inquiry.attempt("Cannot tell a wrong step from drift"):
        steps = _rerun_on_reference_state(inquiry, entry, stream, steps[-1])
    inquiry.limit(trial.convert(entry).seconds + inquiry.elapsed)
    scene = jobs.Scene(entry, trial.with_reference(conversion.plan, entry, trial.streams(), False), stream, steps)

    in_variant = False
    if not target.artifact and (target.model or target.adapter or (target.left, target.right) != (None, None)):
        with inquiry.attempt("Could not run this backend's model in PyTorch"):
            in_variant = trial.with_reference(jobs.differs_in_pytorch, scene)
    if in_variant:
        inquiry.note("This backend's model, adapter or context already differs in PyTorch, before any conversion.")

    explained = in_variant or try_out(inquiry, stream, [*in_float32(entry), *unoptimized(entry)])
    with inquiry.attempt("Cannot tell the module"):
        if target.artifact:
            raise EquivError("nothing links the tensors inside a ready-made artifact to the reference's modules")
        inquiry.check_clock()
        trial.with_reference(jobs.require_python, target.model or trial.case.model)
        (place_in_variant if in_variant else place_in_conversion)(inquiry, scene, _failing(outcome))
    if not explained:
        try_out(inquiry, stream, alternatives(entry))


def _failing(outcome: Outcome) -> list[TensorResult]:
    return [tensor for tensor in outcome.tensors if not tensor.passed]


def _first_bad_step(outcome: Outcome) -> int:
    return min(tensor.first_bad_step or 0 for tensor in _failing(outcome))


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
