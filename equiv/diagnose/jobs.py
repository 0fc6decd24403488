"""What a diagnosis has its workers do. PyTorch is imported only where it runs."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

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
from equiv.trial.judging import comparison_for, is_ignored, roles_of
from equiv.trial.pairing import PairedRunner
from equiv.trial.streams import starting_from

if TYPE_CHECKING:
    from equiv.reference.flat import FlatModule


@dataclass(frozen=True)
class Expectation:
    taps: tuple[Tap, ...]
    ports: Mapping[str, Port]
    recording: Recording
    """The graph's own feeds. The last step holds the taps and their floors."""


@dataclass(frozen=True)
class Artifact:
    path: Path
    signature: Signature
    names: Mapping[str, str]
    """From its extra outputs to their taps."""


def hides_state(workshop: Workshop, stream: Stream, step: int) -> bool:
    from equiv.diagnose import eager

    begin("reference", "diagnosis: looking for hidden state")
    return eager.hides_state(eager.private(workshop).reference, stream, step)


def differs_in_pytorch(workshop: Workshop, entry: Entry, plan: Plan, stream: Stream) -> bool:
    """Whether the model that was converted fails before any conversion."""
    begin("reference", "diagnosis: running the variant in PyTorch")
    recording = stream.recording
    comparison = comparison_for(workshop.case, entry, roles_of(recording.outputs, recording.state), recording.steps)
    rehearsal = _rehearse(workshop, entry, plan, stream, recording.feeds(), range(recording.steps))
    for step in counted(recording):
        try:
            comparison.add(step, next(rehearsal)[1])
        except Exception:
            if all(tensor.passed for tensor in comparison.tensors()):
                raise
            break  # State that has gone wrong may not fit the next step.
    return not all(tensor.passed for tensor in comparison.tensors())


def read_variant(
    workshop: Workshop, entry: Entry, plan: Plan, stream: Stream, steps: range
) -> tuple[tuple[Tap, ...], tuple[Tap, ...], Reading]:
    """The reference's taps, the variant's, and how they compare in PyTorch."""
    from equiv.diagnose.eager import Watched, private, reference_calls

    begin("reference", "diagnosis: comparing the variant's modules with the reference's")
    case, reference, target = workshop.case, private(workshop).reference, entry.target
    results = [*stream.recording.outputs, *stream.recording.state]
    calls = list(reference_calls(reference, stream, steps))
    taps, expected = Watched(case, reference.module, results, calls).calibrated(workshop, target.precision)

    feeds, given = zip(*_rehearse(workshop, entry, plan, stream, stream.recording.calls(), steps), strict=True)
    variant = Watched(case, _module(workshop, entry, plan), _results(plan), feeds).once()
    actual = {tap.name: variant.tensors[tap.name] for tap in variant.taps if not tap.is_result}
    if target.adapter or target.left is not None or target.right is not None:  # Another layout is then no fault.
        shapes = {name: values.squeeze().shape for name, values in expected.expected.items()}
        actual = {name: values for name, values in actual.items() if values.squeeze().shape == shapes.get(name)}
    actual |= {name: values for name, values in given[-1].items() if not is_ignored(target, name)}
    return taps, variant.taps, read(expected, actual, target.precision)


def expect(workshop: Workshop, entry: Entry, plan: Plan, stream: Stream, steps: range) -> Expectation:
    """What the module that was converted computes in PyTorch."""
    from equiv.diagnose.eager import Watched, private
    from equiv.diagnose.exposing import ports_of

    begin("reference", "diagnosis: calibrating the modules")
    feeds = [feed for feed, _ in _rehearse(workshop, entry, plan, stream, stream.recording.calls(), steps)]
    watched = Watched(workshop.case, _module(workshop, entry, plan), _results(plan), feeds)
    taps, last = watched.calibrated(workshop, entry.target.precision)
    recording = Recording.write(workshop.new_path(), [*(Step(feed, {}) for feed in feeds[:-1]), last], ())
    return Expectation(taps, ports_of(program_for(private(workshop), entry, plan)), recording)


def expose(workshop: Workshop, entry: Entry, plan: Plan, taps: Sequence[Tap], ports: Sequence[Port]) -> Artifact:
    """Convert again, with these taps as further outputs. The entry's other schedules usually ask for the same."""
    from equiv.diagnose.eager import private
    from equiv.diagnose.exposing import exposing

    names = {port.name: tap.name for port, tap in zip(ports, taps, strict=True)}

    def make() -> Artifact:
        program = exposing(program_for(private(workshop), entry, plan), taps, ports)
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
    absent = [name for name in artifact.names if name in results and results[name].ravel()[:2].tolist() == [ABSENT]]
    actual = {artifact.names.get(name, name): values for name, values in results.items() if name not in absent}
    return read(step, actual, entry.target.precision)


def require_python(workshop: Workshop, spec: Model) -> None:
    """Raise for a model whose modules run out of Python's sight."""
    import torch

    if spec.file or isinstance(workshop.reference.module.model, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise EquivError("the model is TorchScript or an exported program, whose modules cannot be watched")


def _results(plan: Plan) -> list[str]:
    return [port.name for port in plan.graph.signature.outputs]


def _module(workshop: Workshop, entry: Entry, plan: Plan) -> "FlatModule":
    from equiv.diagnose.eager import private

    return cast("FlatModule", program_for(private(workshop), entry, plan).module)


def _rehearse(
    workshop: Workshop, entry: Entry, plan: Plan, stream: Stream, feeds: Iterator[Arrays], steps: range
) -> Iterator[tuple[Arrays, Arrays]]:
    """These steps in PyTorch, by way of the entry's adapter: what the graph is fed, and what the case gets back."""
    from equiv.diagnose.eager import EagerSession

    session = EagerSession(_module(workshop, entry, plan), plan.graph.signature, workshop.case.seed)
    bridge = Bridge(workshop.case, entry)
    runner = PairedRunner(session, plan.graph, bridge, stream.recording.state)
    chosen = islice(bridge.in_context(stream, feeds), steps.start, steps.stop)
    for _, results in run(runner, starting_from(bridge.own_state(stream), chosen)):
        yield session.last_feed, results
