"""The job that runs a converted model through a recording."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from equiv.backends.registry import create
from equiv.isolation.child import begin, counted
from equiv.isolation.failures import describe
from equiv.records.errors import EquivError, StageError
from equiv.records.results import TensorResult
from equiv.records.tensors import Arrays, Step, next_name
from equiv.stream.loop import run
from equiv.trial.bridge import Bridge
from equiv.trial.conversion import Converted
from equiv.trial.judging import Entry, Outcome, comparison_for, is_ignored, require_matches, roles_of
from equiv.trial.pairing import PairedRunner
from equiv.trial.streams import Stream, starting_from
from equiv.trial.workshop import Workshop


def load(workshop: Workshop, entry: Entry, converted: Converted, bridge: Bridge, stream: Stream) -> PairedRunner:
    begin("load", f"loading the model in {entry.name}")
    if not converted.artifact.exists():
        keys = ("backends", entry.name, "artifact")
        raise workshop.case.mistake(keys, f"there is no {converted.artifact}; paths are relative to the case file")
    opening = partial(create(entry.name, entry.target).load, converted.artifact, converted.graph.signature)
    target = entry.target
    session = workshop.keep("session", (converted, entry.name, target.precision, target.options), opening)
    theirs = [*session.inputs, *session.outputs]
    for name, new in target.names.items():
        if new not in theirs:
            problem = f"the artifact has no '{new}'; it has {', '.join(theirs)}. Write 'case name: artifact name'"
            raise workshop.case.mistake(("backends", entry.name, "names", name), problem)
    ours = [*workshop.case.inputs, *stream.recording.outputs, *stream.recording.state]
    known = [*ours, *theirs, *converted.graph.inputs, *converted.graph.outputs]
    require_matches(workshop.case, ("backends", entry.name, "ignore"), target.ignore, known)
    return PairedRunner(session, converted.graph, bridge, stream.recording.state)


def compare(workshop: Workshop, entry: Entry, converted: Converted, stream: Stream, own_state: bool = True) -> Outcome:
    """With `own_state` off, every step starts from the reference's state."""
    recording = stream.recording
    bridge = Bridge(workshop.case, entry)
    runner = load(workshop, entry, converted, bridge, stream)
    roles = roles_of(recording.outputs, recording.state)
    comparison = comparison_for(workshop.case, entry, roles, recording.steps)
    feeds = bridge.in_context(stream, recording.feeds() if own_state else recording.calls())
    actual = run(runner, starting_from(bridge.own_state(stream), feeds))

    begin("run", f"running {entry.name}")
    unpaired, remarks = Outcome(), []
    for number, step in enumerate(counted(recording)):
        try:
            _, results = next(actual)
        except Exception as error:
            failure = f"at step {number}: {describe(error)}"
            if number and (outcome := Outcome.of(comparison, f"It then failed {failure}") + unpaired).mismatched:
                return outcome
            if isinstance(error, StageError):
                raise
            raise EquivError(failure) from error
        comparison.add(step, results)
        if number == 0:
            unpaired = _unpaired(entry, roles, runner.state, results)
        if lost := _lost_state(entry, runner.state, step, results):
            remarks += [f"The stream stopped after step {number}, as '{lost}' cannot be fed back."]
            break
    return Outcome.of(comparison, *remarks) + unpaired


def _lost_state(entry: Entry, state: Collection[str], step: Step, results: Arrays) -> str | None:
    """Runtimes that check no shapes would crash on it, and take the finding with them."""
    for name in state:
        if not is_ignored(entry.target, name) and (
            name not in results or results[name].shape != step.expected.get(name, results[name]).shape
        ):
            return name
    return None


def _unpaired(entry: Entry, expected: Collection[str], state: Collection[str], results: Arrays) -> Outcome:
    """The comparison reports what the backend lacks. This adds what the reference lacks, and shows both sides."""
    wanted = [*expected, *entry.target.state]
    ignored = partial(is_ignored, entry.target)
    extra = [name for name in results if name not in wanted and not ignored(name.removesuffix(" (output)"))]
    missing = [name for name in wanted if name not in results and not ignored(name)]
    if not (extra or missing):
        return Outcome()
    failing = TensorResult("", "output", False, 0, np.inf, np.inf, problem="the reference has no such tensor")
    tensors = [replace(failing, name=name) for name in extra]
    tensors += [replace(failing, name=n, role="state", problem="missing") for n in missing if n not in expected]
    ours, theirs = (", ".join(next_name(n) if n in state else n for n in names) for names in (wanted, results))
    remark = (
        f"The results do not pair up.\n  the case expects: {ours}\n  {entry.name} gives: {theirs}\n"
        "Rename with 'names: {case name: artifact name}', leave one out with 'ignore', or write an 'adapter'."
    )
    return Outcome(tuple(tensors), remarks=(remark,))
