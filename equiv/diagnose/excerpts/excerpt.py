"""An excerpt and its source code. What is tried during a diagnosis is the very text that its script holds."""

import ast
import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from equiv.diagnose.tape.records import LAYER, Layer, Operation

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"


@dataclass(frozen=True)
class Excerpt:
    operations: tuple[Operation, ...]
    inputs: tuple[str, ...]
    constants: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(
        cls, operations: Sequence[Operation], variables: Collection[str], outputs: Iterable[str] | None = None
    ) -> "Excerpt":
        """By default it returns each result that none of its operations reads."""
        made = dict.fromkeys(value for operation in operations for value in operation.results)
        read = dict.fromkeys(value for operation in operations for value in operation.reads)
        given = [value for value in read if value not in made]
        inputs = [value for value in given if value in variables] or given[:1]  # A graph needs one.
        constants = [value for value in given if value not in inputs]
        if outputs is None:
            outputs = (value for value in made if value not in read)
        return cls(tuple(operations), tuple(inputs), tuple(constants), tuple(outputs))

    @cached_property
    def layers(self) -> list[Layer]:
        return [operation.layer for operation in self.operations if operation.layer]

    @cached_property
    def weights(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(value for layer in self.layers for value in layer.weights.values()))

    @cached_property
    def names(self) -> dict[str, str]:
        """What the source calls each value."""
        made = [value for operation in self.operations for value in operation.results]
        groups = {"w": self.weights, "c": self.constants, "x": self.inputs, "y": made}
        return {value: f"{letter}{index}" for letter, group in groups.items() for index, value in enumerate(group)}

    def source(self) -> str:
        """A class `Model`, which is built from a dict of the constants and weights."""
        parameters = ", ".join(["self", *(self.names[value] for value in self.inputs)])
        lines = ["class Model(nn.Module):", "    def __init__(self, data):", "        super().__init__()"]
        lines += [f"        {line}" for line in self._members()]
        lines += ["", f"    def forward({parameters}):"]
        lines += [f"        {line}" for line in self._statements()]
        return "\n".join(lines)

    def _members(self) -> Iterator[str]:
        for value in self.constants:
            yield f"self.register_buffer({self.names[value]!r}, data[{self.names[value]!r}])"
        for number, layer in enumerate(self.layers):
            yield f"self.layer{number} = {layer.constructor}"
            if layer.weights:
                weights = ", ".join(f"{key!r}: data[{self.names[value]!r}]" for key, value in layer.weights.items())
                yield f"self.layer{number}.load_state_dict({{{weights}}})"

    def _statements(self) -> Iterator[str]:
        names = self.names | {value: f"self.{self.names[value]}" for value in self.constants}
        returned = dict(names)
        overwritten = {value for operation in self.operations for value in operation.overwrites}
        for value in (*self.inputs, *self.constants):
            if value in overwritten:  # Several converters refuse a model that changes its inputs.
                yield f"{self.names[value]} = {names[value]}.clone()"
                names[value] = self.names[value]
        layer_numbers = count()
        for operation in self.operations:
            if operation.layer:
                names[LAYER] = f"self.layer{next(layer_numbers)}"
            for statement in operation.code:
                yield ast.unparse(renamed(statement, names))
            for value in operation.results:
                if value in overwritten and value in self.outputs:
                    returned[value] = f"kept_{names[value]}"
                    yield f"{returned[value]} = {names[value]}.clone()"
        results = [returned[value] for value in self.outputs]
        yield f"return ({results[0]},)" if len(results) == 1 else f"return {', '.join(results)}"


def renamed(code: ast.AST, names: dict[str, str]) -> ast.AST:
    code = copy.deepcopy(code)
    for node in ast.walk(code):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return code
