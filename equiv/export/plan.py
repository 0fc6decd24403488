"""The graph that a backend is to run: its ports, its names and its export examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from equiv.backends.named import NamedBackend
from equiv.case import Target
from equiv.export.examples import ExportExamples, choose_examples
from equiv.jobs.context import WorkerContext
from equiv.pairing.adapter import FeedAdapter, tensors_of
from equiv.pairing.names import NameMap, Naming, is_ignored
from equiv.records.complexes import as_pairs
from equiv.records.tensors import Array, Port, next_name
from equiv.stream.recording import RecordedSchedule, Recording
from equiv.workers import begin

if TYPE_CHECKING:
    from equiv.reference.flat import FlatModule


@dataclass(frozen=True)
class ExportPlan:
    names: NameMap
    examples: tuple[dict[str, Any], ...]
    """A graph's arguments, Python constants among them."""


@dataclass(frozen=True)
class _Result:
    port: Port
    key: object
    """Under which the model returns it."""


def plan_export(context: WorkerContext, entry: NamedBackend, streams: Sequence[RecordedSchedule]) -> ExportPlan:
    context.reference  # noqa: B018  (so that a failure to build it is blamed on the reference)
    begin("load" if entry.target.artifact else "convert", "choosing export examples")
    found = choose_examples(context, FeedAdapter(context.case, entry), streams)
    recording = streams[0].recording
    if entry.target.artifact:
        plan = ExportPlan(_artifact_names(context, entry.target, found, recording), found.examples)
    else:
        plan = _conversion_plan(context, entry, found, recording)
    complexes = [name for name, values in next(iter(recording)).expected.items() if values.dtype.kind == "c"]
    complexes += [name for name, tensor in entry.target.state.items() if "complex" in tensor.dtype]
    return replace(plan, names=replace(plan.names, complexes=frozenset(complexes)))


def port_between(name: str, first: Array, second: Array) -> Port:
    """The port of a result, given its value on each export example. An axis is dynamic where the two differ."""
    sizes = enumerate(zip(first.shape, second.shape, strict=False))
    dynamic = {axis: (min(one, other), max(one, other)) for axis, (one, other) in sizes if one != other}
    return Port(name, first.dtype.name, first.shape, dynamic)


def _conversion_plan(
    context: WorkerContext, entry: NamedBackend, found: ExportExamples, recording: Recording
) -> ExportPlan:
    from equiv.export.program import module_for
    from equiv.reference.onnx import OnnxModule

    module = module_for(context, entry, found.examples[0])
    results = _results(module, entry.target, found, recording)
    if not isinstance(module.model, OnnxModule):
        return ExportPlan(NameMap.for_export(found.inputs, [result.port for result in results]), found.examples)

    # The file is converted as it stands, with its own names, its own order, and an input for each constant.
    theirs = module.binding.parameters
    constants = {
        name: module.model.typed(theirs[name], value)
        for name, value in module.calling.constants.items()
        if name in theirs
    }
    ports = {name: Port(name, values.dtype.name, values.shape) for name, values in constants.items()}
    ports |= {port.name: port for port in found.inputs}
    by_key = {result.key: result.port for result in results}
    outputs = {key: by_key[key] for key in module.model.file.outputs}
    naming = Naming(theirs, {port.name: key for key, port in outputs.items()})
    names = NameMap.of([ports[name] for name in theirs], list(outputs.values()), naming)
    return ExportPlan(names, tuple(example | constants for example in found.examples))


def _results(module: "FlatModule", target: Target, found: ExportExamples, recording: Recording) -> list[_Result]:
    """What the module returns, under the case's names: the outputs, then the next state."""
    import torch

    from equiv.reference.arrays import to_numpy, torch_values
    from equiv.reference.trees import name_results

    module.reset_stream()
    values = []
    for example in found.examples:
        with torch.no_grad():
            outputs, state = module.results(torch_values({n: as_pairs(v) for n, v in tensors_of(example).items()}))
        values.append([as_pairs(to_numpy(tensor)) for _, tensor in (*outputs, *state)])
    paths = [keys for keys, _ in (*outputs, *state)]

    kept = [name for name in recording.outputs if not is_ignored(target, name)]  # A variant need not return the rest.
    if target.adapter and not module.state:
        names = _names_after_adapter(module, paths, values[0], kept, found.inputs, recording)
    else:
        wanted = kept if len(outputs) == len(kept) else recording.outputs
        names = [*name_results(paths[: len(outputs)], wanted), *map(next_name, module.state)]
    rows = zip(names, values[0], values[-1], paths, strict=True)
    return [_Result(port_between(name, first, last), keys and keys[0]) for name, first, last, keys in rows]


def _names_after_adapter(
    module: "FlatModule",
    paths: Sequence[tuple[Any, ...]],
    results: Sequence[Array],
    kept: Sequence[str],
    inputs: Sequence[Port],
    recording: Recording,
) -> list[str]:
    """The results beyond the outputs are the next values of the last inputs."""
    from equiv.reference.trees import name_results

    fed = next(recording.feeds()).keys() - recording.state
    lacks_ignored = _are_carried(results[len(kept) :], [port for port in inputs if port.name not in fed])
    outputs = kept if lacks_ignored else recording.outputs
    count = min(max(len(paths) - len(outputs), 0), len(inputs))
    carried = sorted((port.name for port in inputs[len(inputs) - count :]), key=module.call_order.index)
    unnamed = [f"output.{position}" for position in range(len(outputs), len(paths) - count)]
    keys = [(next_name(path[-1]),) if path and path[-1] in carried else path for path in paths]
    return name_results(keys, [*outputs[: len(paths) - count], *unnamed, *map(next_name, carried)])


def _are_carried(results: Sequence[Array], ports: Sequence[Port]) -> bool:
    """Whether these results can be the next values of the last of these inputs."""
    pairs = zip(reversed(results), reversed(ports), strict=False)
    return len(results) <= len(ports) and all((y.dtype.name, y.ndim) == (x.dtype, len(x.shape)) for y, x in pairs)


def _artifact_names(context: WorkerContext, target: Target, found: ExportExamples, recording: Recording) -> NameMap:
    """What a ready-made model should look like, and what it may call its tensors."""
    first = next(iter(recording))
    any_input_varies = any(port.dynamic for port in found.inputs)
    outputs = [_expected_port(name, as_pairs(first.expected[name]), any_input_varies) for name in recording.outputs]
    fed = first.feed.keys() - recording.state
    state = [port for port in found.inputs if port.name not in fed]
    ignored = {port.name for port in (*found.inputs, *outputs) if is_ignored(target, port.name)}
    ignored |= {next_name(port.name) for port in state if port.name in ignored}
    outputs += [replace(port, name=next_name(port.name)) for port in state]
    arguments = [name for name in found.examples[0] if name not in ignored]
    return NameMap.for_artifact(
        found.inputs, outputs, target, ignored, arguments, _reference_naming(context, recording)
    )


def _reference_naming(context: WorkerContext, recording: Recording) -> Naming | None:
    """The names in the reference's own ONNX file, which the tools that work on such a file keep."""
    from equiv.reference.arrays import torch_values

    module = context.reference.module
    if not context.case.model.is_onnx:
        return None
    outputs, state = module.results(torch_values(next(recording.feeds())))
    names = [*recording.outputs, *map(next_name, module.state)]
    keys = [keys[0] for keys, _ in (*outputs, *state)]
    return Naming(module.binding.parameters, dict(zip(names, keys, strict=True)))


def _expected_port(name: str, values: Array, may_vary: bool) -> Port:
    dynamic = {axis: (size, size) for axis, size in enumerate(values.shape) if may_vary and size != 1}
    return Port(name, values.dtype.name, values.shape, dynamic)
