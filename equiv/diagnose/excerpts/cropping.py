"""Smaller inputs for a bug script."""

from collections.abc import Sequence

from equiv.diagnose.excerpts.excerpt import Excerpt
from equiv.diagnose.excerpts.running import evaluate
from equiv.diagnose.tape.jobs import Samples
from equiv.diagnose.tape.values import Values
from equiv.jobs.context import WorkerContext
from equiv.records.tensors import Array

SMALL = 256
"""Elements in all. Fewer would make a script no easier to read."""
LENGTH = 8


def cropped(context: WorkerContext, excerpt: Excerpt, samples: Samples, worst: Sequence[tuple[int, int]]) -> Samples:
    """Cut every long axis that PyTorch lets be cut, around the worst element. Axes of one size are cut alike.

    `worst` holds the size of each axis of the wrong result, and that element's index along it.
    """
    given = (*excerpt.inputs, *excerpt.constants)
    if sum(samples.failing[value].size for value in given) <= SMALL:
        return samples
    runs = [samples.failing, *(values for values in samples.examples if all(value in values for value in given))]
    fixed, dynamic = set[int](), set[int]()
    for value in given:
        for sizes in zip(*(values[value].shape for values in runs), strict=False):
            (fixed if len(set(sizes)) == 1 else dynamic).update(sizes)
    for size in sorted((size for size in fixed - dynamic if size > LENGTH), reverse=True):
        start = min(dict(worst).get(size, 0), size - LENGTH)
        smaller = [
            Values.of({value: _cut(values[value], size, start) for value in given}, context.new_path(), values)
            for values in runs
        ]
        try:
            evaluate(excerpt, smaller[0])
        except Exception:  # A layer or a reshape needs this size.
            continue
        runs = smaller
    return Samples(runs[0], tuple(runs[1:]))


def _cut(array: Array, size: int, start: int) -> Array:
    return array[(*(slice(start, start + LENGTH) if length == size else slice(None) for length in array.shape), ...)]
