"""Jobs that work out the graph a backend is to run, and convert it."""

import hashlib
import inspect
import keyword
import re
import sys
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from equiv.backends import Backend, Program
from equiv.backends.registry import create
from equiv.case import Case
from equiv.isolation.cache import Facts, file_digest
from equiv.isolation.child import begin
from equiv.isolation.failures import describe
from equiv.records.errors import StageError
from equiv.records.tensors import Arrays, Port, Signature, next_name
from equiv.trial.bridge import Bridge, tensors_of
from equiv.trial.judging import Entry, is_ignored
from equiv.trial.notes import summarise
from equiv.trial.streams import Stream
from equiv.trial.survey import Survey, survey
from equiv.trial.workshop import Workshop

if TYPE_CHECKING:
    from equiv.reference.flat import FlatModule


@dataclass(frozen=True)
class Graph:
    signature: Signature
    inputs: Mapping[str, str]
    """From the names on the case's side of the graph to those of the signature."""
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Plan:
    graph: Graph
    examples: tuple[dict[str, Any], ...]
    key: str | None = None
    """For the cache; None where there is doubt about what the conversion depends on."""


@dataclass(frozen=True)
class Converted:
    artifact: Path
    graph: Graph
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    """How long the conversion took when it was made."""


def plan(workshop: Workshop, entry: Entry, streams: Sequence[Stream], keyed: bool) -> Plan:
    workshop.reference  # noqa: B018  (so that a failure to build it is blamed on the reference)
    begin("load" if entry.target.artifact else "convert", "choosing export examples")
    found = survey(workshop, Bridge(workshop.case, entry), streams)
    if entry.target.artifact:
        return Plan(_expected_graph(entry, found, streams[0]), found.examples)
    planned = Plan(_own_graph(workshop, entry, found, streams[0]), found.examples)
    return replace(planned, key=_cache_key(workshop, entry, planned)) if keyed else planned


def program_for(workshop: Workshop, entry: Entry, planned: Plan) -> Program:
    from equiv.reference.building import seed_everything

    graph = planned.graph
    examples = tuple({graph.inputs[name]: values for name, values in tensors_of(e).items()} for e in planned.examples)
    module = _module(workshop, entry, planned.examples[0])
    module.reset_stream()
    seed_everything(workshop.case.seed)
    return Program(module, graph.signature, examples, partial(_rebuild, workshop.case, entry, planned.examples[0]))


def convert(workshop: Workshop, entry: Entry, planned: Plan, directory: Path) -> Facts:
    program = program_for(workshop, entry, planned)
    begin("convert", f"converting for {entry.name}")
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            artifact = create(entry.name, entry.target).convert(program, directory)
        except Exception as error:
            notes = (f"converter: {note}" for note in summarise(caught))
            raise StageError("convert", "\n".join([describe(error), *notes])) from None
    name = artifact.relative_to(directory).as_posix()
    return {"artifact": name, "notes": summarise(caught), "seconds": time.perf_counter() - started}


def _module(workshop: Workshop, entry: Entry, example: dict[str, Any]) -> "FlatModule":
    from equiv.reference.variants import variant_of

    target = entry.target
    if not (target.model or target.adapter):
        return workshop.reference.module
    key = entry.name, target.model, target.adapter, target.ignore
    return workshop.keep("variant", key, partial(variant_of, workshop.reference, entry.name, target, example))


def _rebuild(case: Case, entry: Entry, example: dict[str, Any]) -> "FlatModule":
    return _module(Workshop(case, Path()), entry, example)


def _output_names(entry: Entry, inputs: Sequence[Port], stream: Stream, count: int) -> list[str]:
    """Results go by position: the outputs, then the next state."""
    outputs = stream.recording.outputs
    if entry.target.adapter:
        carried = min(max(count - len(outputs), 0), len(inputs))
        state = [port.name for port in inputs[len(inputs) - carried :]]
    else:
        state = [*stream.recording.state, *entry.target.state]
    plain = count - len(state)
    return [*outputs[:plain], *(f"output.{n}" for n in range(len(outputs), plain)), *map(next_name, state)]


def _own_graph(workshop: Workshop, entry: Entry, found: Survey, stream: Stream) -> Graph:
    from equiv.reference.runner import call

    module = _module(workshop, entry, found.examples[0])
    module.reset_stream()
    first, *others = (call(module, tensors_of(example).values()) for example in found.examples)
    names = _output_names(entry, found.inputs, stream, len(first))
    outputs = []
    for name, one, another in zip(names, first, others[0] if others else first, strict=True):
        sizes = enumerate(zip(one.shape, another.shape, strict=False))
        outputs.append(Port(name, one.dtype.name, one.shape, {i: (min(s), max(s)) for i, s in sizes if s[0] != s[1]}))
    safe = _identifiers(port.name for port in (*found.inputs, *outputs))
    return _graph(found.inputs, outputs, safe)


def _expected_graph(entry: Entry, found: Survey, stream: Stream) -> Graph:
    """What a ready-made model should look like, for formats that pair by position."""
    target, recording = entry.target, stream.recording
    expected: Arrays = next(iter(recording)).expected
    outputs = [Port(name, expected[name].dtype.name, expected[name].shape) for name in recording.outputs]
    outputs = [
        replace(port, dynamic=_maybe_dynamic(port, found)) for port in outputs if not is_ignored(target, port.name)
    ]
    inputs = [port for port in found.inputs if not is_ignored(target, port.name)]
    fed = {name for name in next(recording.feeds()) if name not in recording.state}
    outputs += [replace(port, name=next_name(port.name)) for port in inputs if port.name not in fed]
    renamed = {next_name(name): next_name(new) for name, new in target.names.items()} | target.names
    return _graph(inputs, outputs, [renamed.get(port.name, port.name) for port in (*inputs, *outputs)])


def _maybe_dynamic(port: Port, found: Survey) -> dict[int, tuple[int, int]]:
    varies = any(other.dynamic for other in found.inputs)
    return {axis: (size, size) for axis, size in enumerate(port.shape) if varies and size != 1}


def _graph(inputs: Sequence[Port], outputs: Sequence[Port], names: Sequence[str]) -> Graph:
    sides = [list(zip(inputs, names, strict=False)), list(zip(outputs, names[len(inputs) :], strict=True))]
    ports = [tuple(replace(port, name=name) for port, name in side) for side in sides]
    return Graph(Signature(*ports), *({port.name: name for port, name in side} for side in sides))


def _identifiers(names: Iterable[str]) -> list[str]:
    """Distinct names that every converter takes as they are."""
    taken: dict[str, None] = {}
    for name in names:
        safe = re.sub(r"\W", "_", name, flags=re.ASCII)
        safe = safe if safe[0].isalpha() else f"t{safe}"
        while safe in taken or keyword.iskeyword(safe) or re.fullmatch(r"(in|out)\d+", safe):
            safe += "_"
        taken[safe] = None
    return list(taken)


def _cache_key(workshop: Workshop, entry: Entry, planned: Plan) -> str | None:
    from equiv.reference.provenance import behaviour_digest

    backend = create(entry.name, entry.target)
    if backend.conversion_key() is None:
        return None
    spec = entry.target.model or workshop.case.model
    with suppress(Exception):
        program = program_for(workshop, entry, planned)
        parts = [
            behaviour_digest(program.module, map(program.tensors, range(len(program.examples)))),
            spec.file and file_digest(spec.file),
            (spec.args, spec.method, workshop.case.constants, program.signature),
            (backend.conversion_key(), _converter_sources(backend)),
            (sys.version, sorted({p.name for folder in sys.path for p in Path(folder).glob("*.dist-info")})),
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]
    return None


def _converter_sources(backend: Backend[Any]) -> list[str]:
    convert = type(backend).convert
    source = Path(inspect.getfile(convert))
    files = sorted(source.parent.rglob("*.py")) if source.with_name("__init__.py").exists() else [source]
    return [convert.__qualname__, *map(file_digest, files)]
