"""From a failing example to the shortest and plainest that fails in the same way.

Hypothesis shrinks only what it drew itself, which leaves out the sweep, and it takes no time limit. Here an attempt
may cost a worker's restart, so the few changes that are likely to work come first.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from equiv.explore.attempts import Attempt
from equiv.explore.patterns import Pattern
from equiv.explore.space import Example

MAX_ATTEMPTS = 200
MAX_ERRORS = 12
MARGIN = 4
"""A mismatch is not shrunk to fewer times its tolerance than this, so that it also fails on another machine."""
MOST_SIZES = 8

Change = Callable[[Attempt], Iterator[Example]]


def shrink(failure: Attempt, attempt: Callable[[Example], Attempt], seconds: float) -> tuple[Attempt, bool]:
    """The smallest failure that was reached, and whether it was reached within the limits."""
    # A hang has used the time up already, and would again.
    deadline = time.monotonic() + seconds - (failure.seconds if failure.error else 0)
    tried, errors = {failure.example}, 0
    while True:
        before = failure
        for change in _changes(len(failure.example.patterns)):
            candidates = change(failure)
            while candidate := next(candidates, None):
                if candidate in tried:
                    continue
                if time.monotonic() >= deadline or len(tried) > MAX_ATTEMPTS or errors >= MAX_ERRORS:
                    return failure, False
                tried.add(candidate)
                result = attempt(candidate)
                errors += result.error is not None
                if _fails_alike(result, failure):
                    failure, candidates = result, change(result)
        if failure is before:
            return failure, True


def _fails_alike(result: Attempt, failure: Attempt) -> bool:
    if failure.error:
        return result.error is not None
    return result.failed and not result.error and result.tolerance_used >= min(MARGIN, failure.tolerance_used)


def _changes(inputs: int) -> list[Change]:
    ordinary = [partial(_plainer, index, 1) for index in range(inputs)]
    plainer = [partial(_plainer, index, None) for index in range(inputs)]
    return [_earlier_end, _later_start, *ordinary, _smaller_chunks, *plainer]


def _earlier_end(failure: Attempt) -> Iterator[Example]:
    example, steps = failure.example, len(failure.example.chunks)
    bad = [tensor.first_bad_step + 1 for tensor in failure.outcome.tensors if tensor.first_bad_step is not None]
    for count in [*sorted(bad)[:1], 1, *(steps - dropped for dropped in _halves(steps))]:
        yield example.first_steps(count)
    yield replace(example, missing=None)


def _later_start(failure: Attempt) -> Iterator[Example]:
    example, chunks = failure.example, failure.example.chunks
    for dropped in [len(chunks) - 1, *_halves(len(chunks))]:
        yield _recut(example, chunks[dropped:], sum(chunks[:dropped]), dropped)


def _smaller_chunks(failure: Attempt) -> Iterator[Example]:
    example, chunks = failure.example, failure.example.chunks
    for size in _smaller(example.space.sizes_at(len(chunks) - 1), max(chunks)):
        yield _recut(example, [min(chunk, size) for chunk in chunks])
    for step, chunk in enumerate(chunks[:MOST_SIZES]):
        for size in _smaller(example.space.sizes_at(step), chunk):
            smaller = [*chunks[:step], size, *chunks[step + 1 :]]
            yield _recut(example, smaller)
            if step == 0:  # What matters may be at the chunk's end.
                yield _recut(example, smaller, frames=chunk - size)


def _plainer(index: int, most: int | None, failure: Attempt) -> Iterator[Example]:
    example, pattern = failure.example, failure.example.patterns[index]
    ranked = list(example.space.patterns.values())[index]
    for plain in ranked[: ranked.index(Pattern(pattern.kind, pattern.level))][:most]:
        changed = plain if plain.kind == "declared" else replace(pattern, kind=plain.kind, level=plain.level)
        yield replace(example, patterns=(*example.patterns[:index], changed, *example.patterns[index + 1 :]))


def _recut(example: Example, wanted: Sequence[int], frames: int = 0, steps: int = 0) -> Example:
    """Other chunks of the same signals, which start so many frames or steps later."""
    chunks = example.space.fit(wanted)
    patterns = tuple(
        replace(pattern, start=pattern.start + (steps if domain.time_axis is None else frames))
        for domain, pattern in zip(example.space.domains.values(), example.patterns, strict=True)
    )
    return Example(example.space, chunks, patterns, example.missing and min(example.missing, chunks[-1] - 1))


def _halves(count: int) -> Iterator[int]:
    while count := count // 2:
        yield count


def _smaller(sizes: Sequence[int], than: int) -> list[int]:
    """The least few, since faults come and go with a size's remainders, and then some on the way up."""
    below = sizes[: sizes.index(than)] if than in sizes else sizes[:1]
    return [*below[:MOST_SIZES], *(below[-back] for back in _halves(len(below)))]
