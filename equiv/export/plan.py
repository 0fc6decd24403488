"""The graph that a backend is to run: its ports, its names and its export examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from equiv.backends.named import NamedBackend
from equiv.case import Target
from equiv.export.examples import ExportExamples, choose_examples
from equiv.jobs.context import WorkerContext
from equiv.pairing.adapter import FeedAdapter, tensors_of
from equiv.pairing.names import NameMap, is_ignored
from equiv.records.tensors import Array, Port, next_name
from equiv.stream.recording import RecordedSchedule, Recording
from equiv.workers import begin


@dataclass(frozen=True)
class ExportPlan:
    names: NameMap
    examples: tuple[dict[str, Any], ...]
    """A graph's arguments, Python constants among them."""


def plan_export(context: WorkerContext, entry: NamedBackend, streams: Sequence[RecordedSchedule]) -> ExportPlan:
    context.reference  # noqa: B018  (so that a failure to build it is blamed on the reference)
    begin("load" if entry.target.artifact else "convert", "choosing export examples")
    found = choose_examples(context, FeedAdapter(context.case, entry), streams)
    recording = streams[0].recording
    if entry.target.artifact:
        return ExportPlan(_artifact_names(entry.target, found, recording), found.examples)
    outputs = _output_ports(context, entry, found, recording)
    return ExportPlan(NameMap.for_export(found.inputs, outputs), found.examples)


def port_between(name: str, first: Array, second: Array) -> Port:
    """The port of a result, given its value on each export example. An axis is dynamic where the two differ."""
    sizes = enumerate(zip(first.shape, second.shape, strict=False))
    dynamic = {axis: (min(one, other), max(one, other)) for axis, (one, other) in sizes if one != other}
    return Port(name, first.dtype.name, first.shape, dynamic)


def _output_ports(
    context: WorkerContext, entry: NamedBackend, found: ExportExamples, recording: Recording
) -> list[Port]:
    from equiv.export.program import module_for
    from equiv.reference.runner import call

    module = module_for(context, entry, found.examples[0])
    module.reset_stream()
    results = [call(module, tensors_of(example).values()) for example in found.examples]
    names = _output_names(entry.target, found.inputs, recording, len(results[0]))
    return [port_between(*row) for row in zip(names, results[0], results[-1], strict=True)]


def _output_names(target: Target, inputs: Sequence[Port], recording: Recording, count: int) -> list[str]:
    """Results go by position: the outputs, then the next state."""
    outputs = recording.outputs
    if target.adapter:  # The results beyond the outputs are the next values of the last inputs.
        carried = min(max(count - len(outputs), 0), len(inputs))
        state = [port.name for port in inputs[len(inputs) - carried :]]
    else:
        state = [*recording.state, *target.state]
    plain = count - len(state)
    unnamed = [f"output.{position}" for position in range(len(outputs), plain)]
    return [*outputs[:plain], *unnamed, *map(next_name, state)]


def _artifact_names(target: Target, found: ExportExamples, recording: Recording) -> NameMap:
    """What a ready-made model should look like, for formats that pair by position."""
    first = next(iter(recording))
    any_input_varies = any(port.dynamic for port in found.inputs)
    inputs = [port for port in found.inputs if not is_ignored(target, port.name)]
    outputs = [
        _expected_port(name, first.expected[name], any_input_varies)
        for name in recording.outputs
        if not is_ignored(target, name)
    ]
    fed = first.feed.keys() - recording.state
    next_state = [replace(port, name=next_name(port.name)) for port in inputs if port.name not in fed]
    return NameMap.for_artifact(inputs, [*outputs, *next_state], target.names)


def _expected_port(name: str, values: Array, may_vary: bool) -> Port:
    dynamic = {axis: (size, size) for axis, size in enumerate(values.shape) if may_vary and size != 1}
    return Port(name, values.dtype.name, values.shape, dynamic)
