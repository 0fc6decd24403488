"""What a diagnosis has its workers do. PyTorch is imported only where it runs."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

from equiv.backends import Program
from equiv.backends.registry import create
from equiv.case import Model
from equiv.diagnose.blame import Reading, read
from equiv.diagnose.taps import ABSENT, Tap
from equiv.isolation.child import begin, counted
from equiv.records.errors import EquivError
from equiv.records.tensors import Arrays, Port, Signature, Step
from equiv.stream.files import convert
from equiv.stream.loop import run
from equiv.stream.recording import Recording
from equiv.trial import Entry, Stream, Workshop
from equiv.trial.bridge import Bridge
from equiv.trial.conversion import Plan, program_for
from equiv.trial.judging import comparison_for, roles_of
from equiv.trial.pairing import PairedRunner
from equiv.trial.streams import starting_from

if TYPE_CHECKING:
    from equiv.reference.flat import FlatModule


@dataclass(frozen=True)
class Scene:
    """Where a fault shows."""

    entry: Entry
    plan: Plan
    stream: Stream
    steps: range
    """At the last of these. There are earlier ones only if state cannot be imposed."""

    @property
    def results(self) -> list[str]:
        return list(self.plan.graph.outputs)

    @property
    def names(self) -> dict[str, str]:
        """From the graph's names for the results to the case's."""
        return {theirs: ours for ours, theirs in self.plan.graph.outputs.items()}


@dataclass(frozen=True)
class Expectation:
    taps: Sequence[Tap]
    ports: Mapping[str, Port]
    recording: Recording
    """The graph's own feeds. The last step holds the taps and their floors."""


@dataclass(frozen=True)
class Artifact:
    path: Path
    signature: Signature
    names: Mapping[str, str]
    """From its outputs to their taps."""


def hides_state(workshop: Workshop, stream: Stream, step: int) -> bool:
    from equiv.diagnose import eager

    begin("reference", "diagnosis: looking for hidden state")
    return eager.hides_state(eager.private(workshop).reference, stream, step)


def differs_in_pytorch(workshop: Workshop, scene: Scene) -> bool:
    """Whether the model that was converted fails before any conversion."""
    begin("reference", "diagnosis: running the variant in PyTorch")
    recording = scene.stream.recording
    roles = roles_of(recording.outputs, recording.state)
    comparison = comparison_for(workshop.case, scene.entry, roles, recording.steps)
    rehearsal = _rehearse(workshop, replace(scene, steps=range(recording.steps)), recording.feeds())
    for step in counted(recording):
        try:
            comparison.add(step, next(rehearsal)[1])
        except Exception:
            if all(tensor.passed for tensor in comparison.tensors()):
                raise
            break  # State that has gone wrong may not fit the next step.
    return not all(tensor.passed for tensor in comparison.tensors())


def read_variant(workshop: Workshop, scene: Scene) -> tuple[tuple[Tap, ...], tuple[Tap, ...], Reading]:
    """The reference's taps, the variant's, and how they compare in PyTorch."""
    from equiv.diagnose.eager import Watched, private, reference_calls

    begin("reference", "diagnosis: comparing the variant's modules with the reference's")
    case, reference, target = workshop.case, private(workshop).reference, scene.entry.target
    recording = scene.stream.recording
    results = [*recording.outputs, *recording.state]
    calls = list(reference_calls(reference, scene.stream, scene.steps))
    taps, expected = Watched(case, reference.module, results, calls).calibrated(workshop, target.precision)

    feeds, given = zip(*_rehearse(workshop, scene, recording.calls()), strict=True)
    variant = Watched(case, _module(workshop, scene), scene.results, feeds).once()
    actual = {tap.name: variant.tensors[tap.name] for tap in variant.taps if not tap.is_result}
    if target.adapter or target.left is not None or target.right is not None:  # Another layout is then no fault.
        shapes = {name: values.squeeze().shape for name, values in expected.expected.items()}
        actual = {name: values for name, values in actual.items() if values.squeeze().shape == shapes.get(name)}
    return taps, variant.taps, read(expected, actual | given[-1], target.precision)


def expect(workshop: Workshop, scene: Scene) -> Expectation:
    """What the module that was converted computes in PyTorch."""
    from equiv.diagnose.eager import Watched
    from equiv.diagnose.exposing import ports_of

    begin("reference", "diagnosis: calibrating the modules")
    feeds = [feed for feed, _ in _rehearse(workshop, scene, scene.stream.recording.calls())]
    watched = Watched(workshop.case, _module(workshop, scene), scene.results, feeds)
    taps, last = watched.calibrated(workshop, scene.entry.target.precision)
    recording = Recording.write(workshop.new_path(), [*(Step(feed, {}) for feed in feeds[:-1]), last], ())
    return Expectation(taps, ports_of(_program(workshop, scene)), recording)


def expose(workshop: Workshop, scene: Scene, taps: Sequence[Tap], ports: Sequence[Port]) -> Artifact:
    """Convert again, with these taps as further outputs. The entry's other schedules usually ask for the same."""
    from equiv.diagnose.exposing import exposing

    entry = scene.entry
    names = scene.names | {port.name: tap.name for port, tap in zip(ports, taps, strict=True)}

    def make() -> Artifact:
        program = exposing(_program(workshop, scene), taps, ports)
        begin("convert", f"diagnosis: converting for {entry.name} with {len(taps)} tensors exposed")
        directory = workshop.new_path()
        directory.mkdir()
        with warnings.catch_warnings(action="ignore"):
            return Artifact(create(entry.name, entry.target).convert(program, directory), program.signature, names)

    return workshop.keep("exposed", (entry.name, repr(entry.target), names), make)


def read_backend(workshop: Workshop, entry: Entry, artifact: Artifact, recording: Recording) -> Reading:
    begin("run", f"diagnosis: running {entry.name}")
    session = create(entry.name, entry.target).load(artifact.path, artifact.signature)
    session.reset()
    for step in counted(recording):
        types = {name: declared.dtype or step.feed[name].dtype.name for name, declared in session.inputs.items()}
        results = session.run({name: convert(step.feed[name], dtype, "") for name, dtype in types.items()})
    reached = {name: values for name, values in results.items() if values.size != 1 or values.item() != ABSENT}
    return read(
        step, {artifact.names.get(name, name): values for name, values in reached.items()}, entry.target.precision
    )


def require_python(workshop: Workshop, spec: Model) -> None:
    """Raise for a model whose modules run out of Python's sight."""
    import torch

    if spec.file or isinstance(workshop.reference.module.model, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise EquivError("the model is TorchScript or an exported program, whose modules cannot be watched")


def _program(workshop: Workshop, scene: Scene) -> Program:
    from equiv.diagnose.eager import private

    return program_for(private(workshop), scene.entry, scene.plan)


def _module(workshop: Workshop, scene: Scene) -> "FlatModule":
    return cast("FlatModule", _program(workshop, scene).module)


def _rehearse(workshop: Workshop, scene: Scene, feeds: Iterator[Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
    """The steps in PyTorch, by way of the entry's adapter: what the graph is fed, and what the case gets back."""
    from equiv.diagnose.eager import EagerSession

    graph, stream = scene.plan.graph, scene.stream
    session = EagerSession(_module(workshop, scene), graph.signature, workshop.case.seed)
    bridge = Bridge(workshop.case, scene.entry)
    runner = PairedRunner(session, graph, bridge, stream.recording.state)
    chosen = islice(bridge.in_context(stream, feeds), scene.steps.start, scene.steps.stop)
    for _, results in run(runner, starting_from(bridge.own_state(stream), chosen)):
        yield session.last_feed, results
