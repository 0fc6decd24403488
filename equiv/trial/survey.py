"""Which axes are dynamic, and which steps serve as export examples. Both follow from the case file alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from equiv.case import Schedule, Source
from equiv.isolation.failures import describe
from equiv.records.tensors import Port, Step
from equiv.stream.recording import Recording
from equiv.trial.bridge import Bridge, tensors_of
from equiv.trial.streams import Stream, live_steps
from equiv.trial.workshop import Workshop

Sizes = tuple[tuple[str, int, int], ...]
"""The size of every axis of a step's tensors, as (name, axis, size)."""


@dataclass(frozen=True)
class Survey:
    inputs: tuple[Port, ...]
    examples: tuple[dict[str, Any], ...]
    """A graph's arguments, Python constants among them."""


def survey(workshop: Workshop, bridge: Bridge, streams: Sequence[Stream]) -> Survey:
    # Ties go to the earlier stream, so a schedule that is appended, as in a reproducer, changes no example.
    limits = workshop.keep("explore limits", None, lambda: _explore_limits(workshop, streams))
    streams = [streams[0], *limits, *streams[1:]]
    seen = _distinct_sizes(bridge, streams)
    ranges = _dynamic_ranges(list(seen))
    if not any(_small_axes(sizes, ranges) == 0 for sizes in seen):
        seen |= _roomier_steps(workshop, bridge, streams, list(seen))
        ranges = _dynamic_ranges(list(seen))

    # Exporters treat sizes 0 and 1 as special. pnnx takes an axis for fixed unless two examples differ in it.
    first = min(seen, key=lambda sizes: (_small_axes(sizes, ranges, below=1), _small_axes(sizes, ranges)))
    second = min(
        seen,
        key=lambda sizes: (len(set(sizes) & set(first)), _small_axes(sizes, ranges, 1), _small_axes(sizes, ranges)),
    )
    places = [seen[sizes] for sizes in dict.fromkeys([first, second])]
    examples = tuple(next(islice(graph_calls(bridge, stream), step, None)) for stream, step in places)
    ports = tuple(
        Port(name, values.dtype.name, values.shape, {axis: span for (of, axis), span in ranges.items() if of == name})
        for name, values in tensors_of(examples[0]).items()
    )
    return Survey(ports, examples)


def graph_calls(bridge: Bridge, stream: Stream) -> Iterator[dict[str, Any]]:
    own, state = bridge.own_state(stream), stream.recording.state
    for call in bridge.in_context(stream, stream.recording.calls()):
        yield bridge.inputs({name: call[name] for name in (*bridge.case.tensor_inputs, *state)} | own)


def _distinct_sizes(bridge: Bridge, streams: Sequence[Stream]) -> dict[Sizes, tuple[Stream, int]]:
    seen: dict[Sizes, tuple[Stream, int]] = {}
    for stream in streams:
        for step, call in enumerate(graph_calls(bridge, stream)):
            shapes = {name: values.shape for name, values in tensors_of(call).items()}
            sizes = tuple((name, axis, size) for name, shape in shapes.items() for axis, size in enumerate(shape))
            seen.setdefault(sizes, (stream, step))
    return seen


def _dynamic_ranges(seen: Sequence[Sizes]) -> dict[tuple[str, int], tuple[int, int]]:
    found: dict[tuple[str, int], set[int]] = {}
    for sizes in seen:
        for name, axis, size in sizes:
            found.setdefault((name, axis), set()).add(size)
    return {place: (min(sizes), max(sizes)) for place, sizes in found.items() if len(sizes) > 1}


def _small_axes(sizes: Sizes, dynamic: dict[tuple[str, int], tuple[int, int]], below: int = 2) -> int:
    return sum(size < below for name, axis, size in sizes if (name, axis) in dynamic)


def _roomier_steps(
    workshop: Workshop, bridge: Bridge, streams: Sequence[Stream], seen: Sequence[Sizes]
) -> dict[Sizes, tuple[Stream, int]]:
    """A prompt comes with an empty cache, and later steps with one token. Two prompts in a row have neither."""
    schedule = streams[0].schedule
    widest = max(schedule.chunks or (schedule.first or 1, schedule.chunk or 1))
    with suppress(Exception):
        extra = _distinct_sizes(bridge, [_probe(workshop, schedule, widest, 2, with_host=False)])
        if _dynamic_ranges([*seen, *extra]).keys() == _dynamic_ranges(seen).keys():
            return {sizes: place for sizes, place in extra.items() if sizes not in seen}
    return {}


def _explore_limits(workshop: Workshop, streams: Sequence[Stream]) -> list[Stream]:
    limits, schedule = workshop.case.explore, streams[0].schedule
    if limits is None or not (limits.chunk or limits.steps):
        return []
    steps = limits.steps or max(stream.recording.steps for stream in streams)
    probes = []
    for chunk in dict.fromkeys(limits.chunk or [max(schedule.chunks or (schedule.first or 1, schedule.chunk or 1))]):
        try:
            probes.append(_probe(workshop, schedule, chunk, steps, with_host=True))
        except Exception as error:
            problem = f"the reference fails on a chunk of {chunk}; narrow these limits.\n{describe(error)}"
            raise workshop.case.mistake(("explore", "chunk"), problem) from None
    return probes


def _probe(workshop: Workshop, like: Schedule, chunk: int, steps: int, with_host: bool) -> Stream:
    """An even stream that is run for its shapes. It may end early, where the model can go no further."""
    stored = [name for name, t in workshop.case.inputs_for(like).items() if t.is_stored and t.time_axis is not None]
    changes = {"chunk": chunk, "steps": steps, "chunks": None, "first": None, "frames": None}
    inputs = like.inputs | {name: Source(constant=0) for name in stored}  # A file may be too short.
    schedule = like.model_copy(update={**changes, "inputs": inputs})

    def as_far_as_it_goes() -> Iterator[Step]:
        live = live_steps(workshop, schedule, with_host, allow_nan=True)
        yield next(live)
        with suppress(Exception):
            yield from live

    recording = Recording.write(workshop.new_path(), as_far_as_it_goes(), workshop.reference.state)
    return Stream(schedule.model_copy(update={"steps": recording.steps}), recording)
