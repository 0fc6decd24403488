"""Running a converted model through a recording."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from equiv.backends import Session
from equiv.backends.named import NamedBackend
from equiv.case import Target
from equiv.compare import ComparisonResult
from equiv.jobs.context import WorkerContext
from equiv.pairing.adapter import FeedAdapter
from equiv.pairing.names import NameMap, is_ignored
from equiv.pairing.session import PairedRunner
from equiv.pairing.tolerances import comparison_for, roles_of
from equiv.records.errors import CaseError, EquivError, StageError
from equiv.records.results import TensorResult
from equiv.records.tensors import Arrays, Step, next_name
from equiv.stream.loop import run, starting_from
from equiv.stream.recording import RecordedSchedule, Recording
from equiv.usercode import describe
from equiv.workers import begin, counted


@dataclass(frozen=True)
class Converted:
    """A model that a runtime can load, be it converted here or ready-made."""

    artifact: Path
    names: NameMap
    folder: Path | None = None
    """Holds all that the conversion wrote, and nothing else. A ready-made model has none."""
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    """How long the conversion took when it was made."""
    warnings: tuple[str, ...] = ()


def compare(
    context: WorkerContext, entry: NamedBackend, converted: Converted, stream: RecordedSchedule, own_state: bool = True
) -> ComparisonResult:
    """Hold the backend against the recording. With `own_state` off, every step starts from the reference's state."""
    recording = stream.recording
    adapter = FeedAdapter(context.case, entry)
    paired = PairedRunner(*_load(context, entry, converted, recording), adapter, recording.state)
    roles = roles_of(recording.outputs, recording.state)
    comparison = comparison_for(context.case, entry, roles, recording.steps)
    feeds = adapter.in_context(stream, recording.feeds() if own_state else recording.calls())
    actual = run(paired, starting_from(adapter.own_state(stream), feeds))

    begin("run", f"running {entry.name}")
    unpaired = ComparisonResult()
    for number, step in enumerate(counted(recording)):
        try:
            _, results = next(actual)
        except Exception as error:
            failure = f"at step {number}: {describe(error)}"
            so_far = ComparisonResult.of(comparison, f"It then failed {failure}") + unpaired
            if number and so_far.verdict == "mismatch":
                return so_far
            if isinstance(error, StageError | CaseError):
                raise
            raise EquivError(failure) from error
        comparison.add(step, results)
        if number == 0:
            unpaired = _unpaired(entry, roles, paired.state, results)
        if lost := _lost_state(entry.target, paired.state, step, results):
            remark = f"The stream stopped after step {number}, as '{lost}' cannot be fed back."
            return ComparisonResult.of(comparison, remark) + unpaired
    return ComparisonResult.of(comparison) + unpaired


def _load(
    context: WorkerContext, entry: NamedBackend, converted: Converted, recording: Recording
) -> tuple[Session, NameMap]:
    """The session stays loaded from one schedule to the next."""
    begin("load", f"loading the model in {entry.name}")
    if not converted.artifact.exists():
        keys = ("backends", entry.name, "artifact")
        raise context.case.mistake(keys, f"there is no {converted.artifact}; paths are relative to the case file")
    key = converted.artifact, entry.target.precision, entry.target.options
    if context.session is None or context.names is None or context.session_key != key:
        context.session = None  # Models are large, so the last goes before the next comes.
        session = entry.create().load(converted.artifact, converted.names.signature)
        context.names = converted.names.fitted(context.case, entry, session)
        if context.names.signature != converted.names.signature:  # A session restores ranks and types by name.
            del session
            session = entry.create().load(converted.artifact, context.names.signature)
        context.session, context.session_key = session, key
    context.names.check(context.case, entry, context.session, [*recording.outputs, *recording.state])
    return context.session, context.names


def _lost_state(target: Target, state: Collection[str], step: Step, results: Arrays) -> str | None:
    """A state that is missing or misshapen. Runtimes that check no shapes would crash on it, and hide the finding."""
    for name in state:
        if is_ignored(target, name):
            continue
        if name not in results or (name in step.expected and results[name].shape != step.expected[name].shape):
            return name
    return None


def _unpaired(
    entry: NamedBackend, expected: Collection[str], state: Collection[str], results: Arrays
) -> ComparisonResult:
    """The comparison reports what the backend lacks. This adds what the reference lacks, and shows both sides."""
    target = entry.target
    wanted = [*expected, *target.state]
    extra = [name for name in results if name not in wanted and not is_ignored(target, name.removesuffix(" (output)"))]
    missing = [name for name in wanted if name not in results and not is_ignored(target, name)]
    if not (extra or missing):
        return ComparisonResult()

    def listed(names: Collection[str]) -> str:
        return ", ".join(next_name(name) if name in state else name for name in names)

    failing = TensorResult("", "output", False, 0, np.inf, np.inf, problem="the reference has no such tensor")
    tensors = [replace(failing, name=name) for name in extra]
    tensors += [
        replace(failing, name=name, role="state", problem="missing") for name in missing if name not in expected
    ]
    remark = (
        "The results do not pair up.\n"
        f"  the case expects: {listed(wanted)}\n"
        f"  {entry.name} gives: {listed(results)}\n"
        "Rename with 'names: {case name: artifact name}', leave one out with 'ignore', or write an 'adapter'."
    )
    return ComparisonResult(tuple(tensors), remarks=(remark,), unpaired=frozenset([*extra, *missing]))
