"""An excerpt in PyTorch: its results, their noise floors, and the program that a backend converts."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from equiv.backends import Program
from equiv.calibrate import calibrate
from equiv.case import Case
from equiv.diagnose.excerpts.excerpt import IMPORTS, Excerpt
from equiv.diagnose.tape.jobs import Samples
from equiv.diagnose.tape.values import Values
from equiv.export.plan import port_between
from equiv.jobs.context import WorkerContext
from equiv.records.tensors import Array, Arrays, Port, Precision, Signature, Step
from equiv.reference import TorchReference
from equiv.reference.arrays import torch_values
from equiv.reference.flat import Calling, FlatModule
from equiv.reference.runner import call
from equiv.stream.recording import Recording


def named(excerpt: Excerpt, chosen: Sequence[str], values: Values) -> Arrays:
    """Some values, under the names that the excerpt's source gives them."""
    return {excerpt.names[value]: values[value] for value in chosen}


def build(excerpt: Excerpt, values: Values) -> FlatModule:
    namespace: dict[str, Any] = {"__name__": "excerpt"}
    exec(f"{IMPORTS}\n{excerpt.source()}", namespace)
    data = named(excerpt, (*excerpt.weights, *excerpt.constants), values)
    calling = Calling([excerpt.names[value] for value in excerpt.inputs], {}, (), by_name=False)
    return FlatModule(namespace["Model"](torch_values(data)).eval(), "forward", calling)


def evaluate(excerpt: Excerpt, values: Values) -> Arrays:
    results = call(build(excerpt, values), (values[value] for value in excerpt.inputs))
    return dict(zip(excerpt.outputs, results, strict=True))


def calibrated(context: WorkerContext, excerpt: Excerpt, values: Values, precision: Precision) -> Step:
    """Its inputs are exact, so its floors are far narrower than those of the same tensors in the whole model."""
    reference = _Reference(context.case, build(excerpt, values), excerpt.outputs)
    feed = named(excerpt, excerpt.inputs, values)
    expected = reference(feed)
    recording = Recording.write(context.new_path(), [Step(feed, expected)], ())
    (floors,) = calibrate(lambda: reference, recording, precision, thorough=False)
    recording.path.unlink()
    return Step(feed, expected, {precision: floors})


def program_of(excerpt: Excerpt, samples: Samples) -> Program:
    """Exported as the model was: on its examples, with an axis dynamic if the failing step has another size."""
    module = build(excerpt, samples.failing)
    failing = named(excerpt, excerpt.inputs, samples.failing)
    examples = []
    for values in samples.examples:
        with suppress(Exception):  # The example took another branch, or a size in the code does not fit it.
            example = named(excerpt, excerpt.inputs, values)
            call(module, example.values())
            examples.append(example)
    first = examples[0] if examples else failing
    other_sizes = [example for example in (*examples, failing) if _shapes(example) != _shapes(first)]
    examples = [first, *other_sizes[:1]]

    inputs = [_input_port(name, [example[name] for example in (*examples, failing)]) for name in first]
    results = [call(module, example.values()) for example in examples]
    outputs = map(port_between, (excerpt.names[value] for value in excerpt.outputs), results[0], results[-1])
    rebuild = partial(build, excerpt, samples.failing)
    return Program(module, Signature(tuple(inputs), tuple(outputs)), tuple(examples), rebuild)


def _shapes(arrays: Arrays) -> list[tuple[int, ...]]:
    return [values.shape for values in arrays.values()]


def _input_port(name: str, seen: Sequence[Array]) -> Port:
    sizes = enumerate(zip(*(values.shape for values in seen), strict=True))
    dynamic = {axis: (min(along), max(along)) for axis, along in sizes if len(set(along)) > 1}
    return Port(name, seen[0].dtype.name, seen[0].shape, dynamic)


class _Reference(TorchReference):
    def __init__(self, case: Case, module: FlatModule, outputs: tuple[str, ...]) -> None:
        self.case, self.module, self.outputs, self.state = case, module, outputs, ()

    def __call__(self, arguments: Arrays, /) -> Arrays:
        return dict(zip(self.outputs, call(self.module, arguments.values()), strict=True))
