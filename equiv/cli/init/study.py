"""Learning how a model is called. This runs in a worker."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from equiv.case import Case, Tensor
from equiv.case.fields import SEEN, TIME
from equiv.cli.init import guesses
from equiv.cli.init.findings import Findings, Hints, Nest
from equiv.cli.init.guesses import declared_shapes
from equiv.cli.init.nones import with_nones
from equiv.cli.init.own_file import with_open_axes
from equiv.cli.init.probe import Attempt, Guess, Probe, search, specs
from equiv.records.errors import EquivError, suggest
from equiv.reference.building import build
from equiv.reference.flat import step_of
from equiv.reference.parameters import Parameters, parameters, required, sounds_like_state
from equiv.reference.torch_internals import pytree
from equiv.reference.trees import dotted, has_words, leaves

_MAKES_STATE = re.compile(
    r"(get_|make_|create_)?(init|initial|initialize|zero|empty)(_(state|cache|kv|past|hidden)s?)+"
)
_BATCH = re.compile(r"\w*batch\w*|bsz?|[bn]", re.I)
_SWITCH = re.compile(r"(use|output|return)_\w+")
_RESETS = re.compile(r"reset(_(state|cache|hidden|stream)s?)?")
_PYTHON_TYPES = ("int", "float", "bool", "str")
STEPS = 20
SEARCH_SECONDS = 5
"""Of guessing shapes, before they are asked for."""
_ASK = "Give shapes as in --input x=1,time,80 --state h=2,1,64, and the frames in a step with --chunk."


def study(outline: Case, hints: Hints) -> Findings:
    make = partial(build, outline, outline.model, ("model",))
    model = make()
    step = step_of(model, outline.model.method)
    takes = Parameters.of(step)
    onnx = hints.onnx or (outline.model.file if outline.model.is_onnx else None)
    declared = declared_shapes(onnx, takes.names) if onnx else {}
    starts_unset = [name for name in takes.default_to_none if _may_be_state(name, takes)]
    flagged = [*hints.inputs, *hints.state]
    names = _argument_names(takes, [*flagged, *(name for name in declared if name not in starts_unset)])
    optional_state = [name for name in starts_unset if name not in names]
    maker = None if hints.state else _method(model, _MAKES_STATE)
    made = _made_state(model, maker, [*names, *optional_state]) if maker else {}
    has_state = any(name in hints.state or sounds_like_state(name) for name in [*names[1:], *optional_state])
    reset = None if made or has_state else _method(model, _RESETS)
    probe = Probe(model, step, reset, hints, make)

    options = {
        name: _options(name, model, step, hints, declared.get(name, []), name == names[0], has_state or bool(made))
        for name in names
        if name not in made
    }
    found = _find(probe, options | {name: [nest] for name, nest in made.items()}, hints.chunks)
    given = None
    if not made:
        found = _with_optional_state(probe, found, optional_state)
        given = _with_caches_given(probe, found, optional_state, model, declared)
        found = _settled(probe, given or found, hints)
    found = _with_token_flags(probe, found, takes)

    state = {name: found.guess[name] for name in found.states[0]}
    inputs = {name: tensor for name, tensor in found.guess.items() if name not in state}
    is_streamed = any(tensor.time_axis is not None for tensor in inputs.values())
    findings = Findings(
        inputs=inputs,
        state=maker if maker and made else pytree.tree_map_only(Tensor, _without_source, state),
        sizes=dict.fromkeys(required(getattr(model, maker)), 1) if maker and made else {},
        reset=None if state else reset,
        outputs=tuple(dotted(*keys) if has_words(keys) else None for keys in found.outputs),
        chunk=found.chunks[0] if is_streamed else None,
        ragged=_ragged(probe, found) if is_streamed else (),
        operations=frozenset([*found.operations, *_scripted_operations(step)]),
        steps=_most_steps(probe, found),
        starts_empty=any(0 in (tensor.shape or ()) for tensor in pytree.tree_leaves(state)),
        artifact=hints.onnx,
    )
    if given is None:  # Otherwise the model returns no state for None.
        findings = with_nones(outline, findings, optional_state)
    carried = [*found.guess, *(() if isinstance(findings.state, str) else findings.state)]
    findings = replace(findings, left_out=tuple(name for name in optional_state if name not in carried))
    if hints.onnx is None:
        return findings
    batch = next(filter(_BATCH.fullmatch, Parameters.of(getattr(model, maker)).names), None) if maker else None
    return with_open_axes(outline, findings, hints.onnx, takes.names, batch)


def _may_be_state(name: str, step: Parameters) -> bool:
    return step.looks_like_state(name) and not (_SWITCH.fullmatch(name) or guesses.by_convention(name, False))


def _most_steps(probe: Probe, found: Attempt) -> int:
    """Only a model that is told its place in the stream, or keeps all of it, can run out."""
    is_counted = any(getattr(nest, "derived", None) in ("positions", "offset") for nest in found.guess.values())
    if not (is_counted or found.states[0] != found.states[-1]):
        return STEPS
    return max(len(probe.attempt(found.guess, [found.chunks[0]] * STEPS).states), 1)


def _argument_names(step: Parameters, flagged: Sequence[str]) -> list[str]:
    """The arguments that must be given: the first, the required ones and those that the user has named."""
    extra = [name for name in flagged if name not in step.names]
    if extra and not (step.takes_more or step.keywords):
        raise EquivError(f"the step has no argument '{extra[0]}'. {suggest(extra[0], step.names)}")
    names = [name for name in step.names if name in step.required or name in flagged] + extra
    if not (names or step.names):
        raise EquivError(f"the step names no argument; choose another with --method, or list them in order. {_ASK}")
    return names if step.required or not step.names else list(dict.fromkeys([step.names[0], *names]))


def _with_token_flags(probe: Probe, found: Attempt, step: Parameters) -> Attempt:
    """An optional mask or positions are fed if the model takes tokens, as the converted model will take them too."""
    first = next(iter(found.guess.values()))
    if not (isinstance(first, Tensor) and first.shape == (1, TIME) and "int" in first.dtype):
        return found
    for name in (name for name in step.default_to_none if name not in found.guess):
        conventional = guesses.by_convention(name, True) if found.states[0] else []
        tried = (
            probe.attempt(found.guess | {name: t}, found.chunks) for t in [*conventional, *guesses.token_flags(name)]
        )
        found = next((attempt for attempt in tried if not attempt.error), found)
    return found


def _method(model: nn.Module, pattern: re.Pattern[str]) -> str | None:
    """One of such a name that needs nothing but, perhaps, a batch size."""
    methods = (name for name in dir(model) if pattern.fullmatch(name) and callable(getattr(model, name)))
    allowed = _BATCH if pattern is _MAKES_STATE else re.compile("")
    return next((m for m in methods if all(map(allowed.fullmatch, required(getattr(model, m))))), None)


def _made_state(model: nn.Module, maker: str, names: list[str]) -> Guess:
    """What the model's own method gives, by argument: as the last one, or spread over the last few."""
    method = getattr(model, maker)
    made = method(*(1 for _ in required(method)))
    if len(names) < 2 or not leaves(made, "the initial state"):
        return {}
    parts = list(made.values()) if isinstance(made, dict) else made if isinstance(made, tuple | list) else [made]
    if 1 < len(parts) < len(names) and sounds_like_state(names[-len(parts)]):
        return dict(zip(names[-len(parts) :], specs(parts), strict=True))
    return {names[-1]: specs(made)}


def _options(
    name: str, model: nn.Module, step: Any, hints: Hints, declared: list[Tensor], is_first: bool, has_state: bool
) -> list[Nest]:
    conventional = [] if is_first else guesses.by_convention(name, has_state)
    guessed = [*conventional, *guesses.for_argument(name, model, is_first)]
    if given := hints.inputs.get(name) or hints.state.get(name):
        if not given.sources and given.shape is None:
            raise EquivError(f"'{name}' needs a shape or a constant. {_ASK}")
        if unknown := {size for size in given.shape or () if isinstance(size, str)} - {TIME, SEEN}:
            raise EquivError(f"'{min(unknown)}' has no size; give '{name}' numbers, and '{TIME}' for the streamed axis")
        return [_with_source(given, guessed) if name in hints.inputs else given]
    is_setting = any(tensor.shape == () for tensor in declared) and not any(
        getattr(guess, "derived", None) for guess in guessed
    )
    annotation = getattr(parameters(step).parameters.get(name), "annotation", None)
    if (is_setting and not sounds_like_state(name)) or getattr(annotation, "__name__", annotation) in _PYTHON_TYPES:
        raise EquivError(f"'{name}' is no tensor; give its value, as in --input '{name}={{constant: 1}}'")
    if declared:
        own = [
            tensor if sounds_like_state(name) and not conventional else _with_source(tensor, guessed)
            for tensor in declared
        ]
        open_ones = [tensor for tensor in declared if tensor.time_axis is not None]
        alike = [
            c.model_copy(update={"dtype": t.dtype})
            for t in open_ones
            for c in conventional
            if len(c.shape or ()) == len(t.shape or ())
        ]
        return [*alike, *own]
    if not guessed:
        raise EquivError(f"no layer tells the shape of '{name}'. {_ASK}")
    return guessed


def _with_source(tensor: Tensor, guessed: Sequence[Nest]) -> Tensor:
    """Random integers need a range, which a guess may have."""
    if "int" not in tensor.dtype or tensor.sources:
        return tensor
    sources = (guess for guess in guessed if isinstance(guess, Tensor) and guess.sources)
    if tensor.time_axis is None:
        sources = (guess for guess in sources if guess.derived != "positions")
    source = next(sources, Tensor(range=(0, 2)))
    return tensor.model_copy(update=source.model_dump(include={"range", "derived", "constant"}, exclude_none=True))


def _find(probe: Probe, options: dict[str, list[Nest]], sizes: tuple[int, ...]) -> Attempt:
    """Two lengths are tried first, since one alone may fit the wrong axis by chance."""
    failures: list[Attempt] = []
    deadline = time.process_time() + SEARCH_SECONDS
    for chunks in ((size, factor * size, size) for size in sizes for factor in (3, 1)):
        seconds_left = deadline - time.process_time()
        if failures and seconds_left <= 0:
            break
        attempt = search(options, partial(probe.attempt, chunks=chunks), seconds_left / 2)
        if attempt.error is None:
            return attempt
        failures.append(attempt)
    attempt = max(failures, key=lambda failure: len(failure.operations))
    chunk = attempt.chunks[0]
    shapes = pytree.tree_map_only(Tensor, lambda t: t.constant if t.shape is None else list(t.shape), attempt.guess)
    tried = ", ".join(f"{name}={shape}".replace("'", "") for name, shape in shapes.items())
    raise EquivError(
        f"found no arguments that the model runs on. With {tried} and {TIME}={chunk}:\n{attempt.error}\n{_ASK}"
    )


def _with_optional_state(probe: Probe, found: Attempt, names: list[str]) -> Attempt:
    """A model that starts from None shows its state in what it returns."""
    if not names or not isinstance(found.result, tuple | list) or len(found.result) <= len(names):
        return found
    first = probe.attempt(found.guess, found.chunks[:1])
    attempt = probe.attempt(
        found.guess | dict(zip(names, specs(first.result)[-len(names) :], strict=True)), found.chunks
    )
    return found if attempt.error else attempt


def _with_caches_given(
    probe: Probe, found: Attempt, names: list[str], model: nn.Module, declared: dict[str, list[Tensor]]
) -> Attempt | None:
    """Of a model that returns its caches only when it is given some, as NeMo's do."""
    options = {name: declared.get(name) or guesses.for_optional_state(name, model) for name in names}
    if not names or found.states[0] or not all(options.values()):
        return None
    known = {name: [nest] for name, nest in found.guess.items()}
    attempt = search(known | options, partial(probe.attempt, chunks=found.chunks), SEARCH_SECONDS / 2)
    return (
        attempt
        if not attempt.error and list(attempt.states[0]) == names and len(attempt.outputs) >= len(found.outputs)
        else None
    )


def _settled(probe: Probe, found: Attempt, hints: Hints) -> Attempt:
    """A guess may run and still be wrong, so state gets the shape that the model keeps returning."""
    *_, before, last = found.states
    steady = {name: nest for name, nest in last.items() if nest == before[name] and name not in hints.state}
    attempt = probe.attempt(found.guess | steady, found.chunks)
    return found if attempt.error else attempt


def _ragged(probe: Probe, found: Attempt) -> tuple[int, ...]:
    """The most uneven chunks that run, and that change no shape of state which even chunks keep."""
    chunk = found.chunks[0]
    is_steady = found.states[0] == found.states[-1]
    short, long = (chunk, 1, 7, 2 * chunk), (chunk, 3 * chunk, chunk, 2 * chunk)
    # A random mask may hide all of a short chunk. No tokenizer gives that, and runtimes differ on it.
    has_random_mask = any(guesses.is_random_mask(name, nest) for name, nest in found.guess.items())
    for chunks in [long] if has_random_mask else [short, long]:
        attempt = probe.attempt(found.guess, chunks)
        if not attempt.error and (not is_steady or all(state == found.states[0] for state in attempt.states)):
            return chunks
    return ()


def _without_source(tensor: Tensor) -> Tensor:
    """An offset that the model itself advances starts at zero like other state."""
    return Tensor(shape=tensor.shape, dtype=tensor.dtype) if tensor.derived else tensor


def _scripted_operations(step: Any) -> list[str]:
    """TorchScript runs out of the probe's sight."""
    return re.findall(r"aten::(\w+)", str(getattr(step, "inlined_graph", "")))
