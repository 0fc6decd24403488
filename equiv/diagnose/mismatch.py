"""Why a backend's results differ, and where."""

from pathlib import Path

from equiv.backends.entry import Entry
from equiv.case.stream.recording import RecordedSchedule
from equiv.compare import ComparisonResult
from equiv.diagnose import jobs
from equiv.diagnose.place import place_in_conversion
from equiv.diagnose.quantized.loss import is_quantized
from equiv.diagnose.ready_made.jobs import study_file
from equiv.diagnose.rewrites import place_in_variant
from equiv.diagnose.run import DiagnosisRun
from equiv.diagnose.variations import alternatives, in_float32, try_out, unoptimized
from equiv.records.results import Diagnosis
from equiv.runner import CaseRunner


def diagnose_mismatch(
    runner: CaseRunner,
    entry: Entry,
    stream: RecordedSchedule,
    outcome: ComparisonResult,
    script_path: Path | None = None,
) -> Diagnosis | None:
    if all(tensor.name in outcome.unpaired for tensor in outcome.failing):
        return None  # The fault is in the names, and the message shows them.
    if outcome.unpaired and is_quantized(runner, entry):
        return None  # The other tensors differ as they must, and are measured once the names are mended.
    run = DiagnosisRun(runner, script_path)
    with run.attempt("The diagnosis stopped"):
        _investigate(run, entry, stream, outcome)
    runner.retire_converter()
    return run.diagnosis


def _investigate(run: DiagnosisRun, entry: Entry, stream: RecordedSchedule, outcome: ComparisonResult) -> None:
    runner, target = run.runner, entry.target
    steps = range(_first_bad_step(outcome) + 1)
    with run.attempt("Cannot tell a wrong step from drift"):
        steps = _rerun_on_reference_state(run, entry, stream, steps[-1])
    if run.diagnosis.cause == "drift":
        run.note(_growth(outcome))
    run.limit(runner.convert(entry).seconds + run.elapsed)
    if target.artifact or (runner.case.model.is_onnx and not target.model):
        _investigate_file(run, entry, stream, steps, outcome)
    else:
        _investigate_conversion(run, entry, jobs.FailingSteps(runner.plan(entry).plan, stream, steps), outcome)
    if run.diagnosis.cause is None and len(steps) > 1:
        run.note(
            "Cannot tell a wrong step from drift: the reference hides its state, so the backend cannot be given it."
        )


def _investigate_file(
    run: DiagnosisRun, entry: Entry, stream: RecordedSchedule, steps: range, outcome: ComparisonResult
) -> None:
    """The file is ready-made, or its reference is one. Either way, no module of it can be converted apart."""
    found = Diagnosis()
    with run.attempt("Cannot tell the module"):
        found = study_file(run, entry, stream, steps, [tensor.name for tensor in outcome.failing])
        run.add(found)
    if not found.cause:
        _try_alternatives(run, entry, stream, try_out(run, stream, [*in_float32(entry), *unoptimized(entry)]))


def _investigate_conversion(
    run: DiagnosisRun, entry: Entry, where: jobs.FailingSteps, outcome: ComparisonResult
) -> None:
    runner, target, stream = run.runner, entry.target, where.stream
    in_variant = False
    if target.has_own_code or target.changes_context:
        with run.attempt("Could not run this backend's model in PyTorch"):
            in_variant = runner.run(jobs.differs_in_pytorch, entry, where)
    if in_variant:
        run.note("This backend's model, adapter or context already differs in PyTorch, before any conversion.")

    explained = in_variant or try_out(run, stream, [*in_float32(entry), *unoptimized(entry)])
    with run.attempt("Cannot tell the module"):
        run.check_clock()
        runner.run(jobs.require_python, target.model or runner.case.model)
        place = place_in_variant if in_variant else place_in_conversion
        place(run, entry, where, outcome.failing)
    _try_alternatives(run, entry, stream, explained)


def _try_alternatives(run: DiagnosisRun, entry: Entry, stream: RecordedSchedule, is_explained: bool) -> None:
    if not is_explained:
        try_out(run, stream, alternatives(entry))
    elif run.diagnosis.cause == "precision":  # One of the runtime's shortcuts may be all that is wrong with it.
        try_out(run, stream, [variation for variation in alternatives(entry) if variation.keeps_artifact])


def _first_bad_step(outcome: ComparisonResult) -> int:
    return min(tensor.first_bad_step or 0 for tensor in outcome.failing)


def _growth(outcome: ComparisonResult) -> str:
    """How the error of the first tensor to fail goes along the stream."""
    tensor = min(outcome.failing, key=lambda tensor: (tensor.first_bad_step or 0, tensor.role != "state"))
    lead = f"Started from the reference's state, every step passes. On its own state, '{tensor.name}'"
    points = [(at, error) for at, error in enumerate(tensor.series.errors) if error] if tensor.series else []
    if tensor.series is None or len(points) < 2:
        return f"{lead} fails from step {tensor.first_bad_step}."
    first, worst = points[0], max(points, key=lambda point: point[1])
    start, end = (f"{error:.2g} at step {at * tensor.series.stride}" for at, error in (first, worst))
    return f"{lead} has an error that grows from {start} to {end}." if worst != first else f"{lead} is off by {end}."


def _rerun_on_reference_state(run: DiagnosisRun, entry: Entry, stream: RecordedSchedule, step: int) -> range:
    """Tell `step` from `drift`. Returns the steps that show the fault, at the last of them."""
    runner = run.runner
    # An exporter keeps a buffer as its trace left it. That shows at step 0, and its cause only at step 1.
    is_the_reference = not (entry.target.has_own_code or entry.target.artifact or entry.kind == "torch")
    has_second_step = stream.recording.steps > 1
    if not step and is_the_reference and has_second_step and runner.run(jobs.hides_state, stream, 1):
        return range(2)
    if step and (entry.target.state or runner.run(jobs.hides_state, stream, step)):
        return range(step + 1)
    if step and stream.recording.state:
        forced = runner.compare(entry, runner.convert(entry), stream, own_state=False)
        if forced.verdict != "mismatch":
            run.add(Diagnosis("drift"))
            return range(step, step + 1)
        step = _first_bad_step(forced)
    run.add(Diagnosis("step"))
    return range(step, step + 1)
