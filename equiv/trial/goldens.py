"""Jobs that hold the reference against a golden, and write one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path

from equiv.backends.registry import versions
from equiv.case import Schedule, Target, relative_name
from equiv.golden import Golden, Header, NewerFormat
from equiv.golden.fingerprint import fingerprint
from equiv.isolation.child import begin
from equiv.records.errors import StageError
from equiv.records.tensors import Step
from equiv.stream.inputs import Inputs
from equiv.stream.loop import run
from equiv.stream.recording import Recording
from equiv.trial.judging import Entry, Outcome, comparison_for, roles_of
from equiv.trial.streams import Stream, record, starting_from, vetted
from equiv.trial.workshop import Workshop


@dataclass(frozen=True)
class Baseline:
    """What backends are held against, and how the reference itself fared."""

    stream: Stream
    outcome: Outcome
    update: str = ""


def _reference_entry(workshop: Workshop) -> Entry:
    # Options under `torch` that make it a backend of its own say nothing about the reference.
    target = workshop.case.backends["torch"]
    return Entry("torch", Target(tolerance=target.tolerance) if target.is_plain else Target())


def live(workshop: Workshop, schedule: Schedule) -> Baseline:
    """Without a golden, the reference is held against a second run of itself, which shows state that leaks."""
    stream = record(workshop, schedule, workshop.case.precisions)
    recording = stream.recording
    comparison = comparison_for(
        workshop.case, _reference_entry(workshop), roles_of(recording.outputs, recording.state), recording.steps
    )
    for step, (_, results) in zip(recording, run(workshop.reference, recording.feeds()), strict=True):
        comparison.add(step, results)
    return Baseline(stream, Outcome.of(comparison))


def replay(workshop: Workshop, schedule: Schedule, path: Path) -> Baseline:
    """Feed the reference the golden's inputs. The recording has the golden's values, and live state between."""
    case, reference = workshop.case, workshop.reference
    shown = relative_name(path, case.root)
    begin("golden", "reading the golden")
    golden = Golden(path, shown)
    header = golden.header
    changed = [part for part, value in fingerprint(case, schedule).items() if header.fingerprint.get(part) != value]
    if changed or set(reference.state) != set(header.state):
        raise _outdated(shown, " and ".join(changed or ["tensor names"]))

    begin("reference", "running the reference")
    reference.reset()
    # State from a function is part of the model, so an edit to it must show.
    initial = {} if isinstance(case.state, dict) else reference.initial_state(Inputs(case, schedule))
    pinned, feeding = tee(golden)
    results = (Step(*pair) for pair in run(reference, starting_from(initial, (step.feed for step in feeding))))
    comparison = comparison_for(case, _reference_entry(workshop), roles_of(header.outputs, header.state), header.steps)

    def merged() -> Iterator[Step]:
        for now, then in zip(vetted(case, reference.state, results), pinned, strict=True):
            if set(reference.outputs) != set(header.outputs):
                raise _outdated(shown, "tensor names")
            step = Step(now.feed, now.expected | then.expected, then.floors)
            comparison.add(step, now.expected)
            yield step

    recording = Recording.write(workshop.new_path(), merged(), reference.state)
    outcome = Outcome.of(comparison)
    if outcome.mismatched:
        outcome = replace(outcome, remarks=_explain(workshop, header))
    return Baseline(Stream(schedule, recording), outcome)


def _outdated(shown: str, changed: str) -> StageError:
    return StageError("golden", f"the golden {shown} is outdated: the case's {changed} changed")


def _explain(workshop: Workshop, header: Header) -> tuple[str, ...]:
    from equiv.reference.provenance import weights_digest

    workshop.reference.reset()
    same = weights_digest(workshop.reference.module) == header.weights
    remarks = ["The weights are the golden's." if same else "The weights are not bit for bit the golden's."]
    if (now := versions(("torch",))["torch"]) != header.versions.get("torch"):
        remarks.append(f"The golden was made with torch {header.versions.get('torch')}, and this is {now}.")
    return tuple(remarks)


def update(workshop: Workshop, schedule: Schedule, path: Path) -> Baseline:
    """Write the golden unless it still holds. The caller holds its lock."""
    from equiv.reference.provenance import weights_digest

    shown = relative_name(path, workshop.case.root)
    try:
        old = replay(workshop, schedule, path)
    except NewerFormat:
        raise
    except StageError as error:
        if error.stage != "golden" and not workshop.case.host:  # An old host's decisions may not suit the new model.
            raise
        reason = str(error).partition("\n")[0].replace(f"the golden {shown}", "it").partition(";")[0]
        change = f"rewritten, as {reason}" if path.exists() else "new"
    else:
        if old.outcome.passed:
            return old
        moved = [f"{t.name} by {t.max_abs_error:.3g}" for t in old.outcome.tensors if not t.passed]
        change = f"rewritten, as the reference moved: {', '.join(moved)}" if moved else "calibrated again"

    case = workshop.case
    recording = record(workshop, schedule, case.precisions).recording
    begin("golden", "writing the golden")
    workshop.reference.reset()
    header = Header(
        fingerprint(case, schedule),
        list(recording.outputs),
        list(recording.state),
        recording.steps,
        weights_digest(workshop.reference.module),
        versions(("torch", "numpy", "pytest-equiv")),
    )
    Golden.write(path, header, recording)
    recording.path.unlink()
    return replace(replay(workshop, schedule, path), update=f"{shown}: {change}")
