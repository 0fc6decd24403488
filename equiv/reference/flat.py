"""A user's step as a module that takes and returns plain tensors, which is all that exporters agree on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from equiv.records.errors import EquivError
from equiv.records.tensors import Array, next_name
from equiv.reference.calling import STATE, Argument, Calling, bindings
from equiv.reference.onnx import OnnxModule
from equiv.reference.parameters import Parameters
from equiv.reference.results import Expected, find_state
from equiv.reference.start import Start
from equiv.reference.trees import KeyPath, leaves
from equiv.workers.usercode import attribute

__all__ = ["Calling", "FlatModule", "step_of"]

Results = list[tuple[KeyPath, Tensor]]
StateFinder = Callable[[tuple[KeyPath, ...]], Mapping[str, int]]


class Graph(Protocol):
    """A model that is a graph already, and that PyTorch does not compute.

    It cannot be traced, so it is converted as it stands, with its own names and an input for each constant.
    No dispatch mode sees its operators.
    """

    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def outputs(self) -> Sequence[str]:
        """The keys of its result, in its own order."""

    def forward(self, *arguments: Any) -> dict[str, Tensor]: ...

    def typed(self, name: str, value: Any) -> Array:
        """A tensor or a Python constant, as that input takes it."""

    def write_onnx(self, path: Path) -> None: ...

    def watch_nodes(self, watcher: Callable[[Any, list[Any]], list[Any]]) -> None:
        """Until the next reset, pass each node's results through this."""


def step_of(model: nn.Module, method: str) -> Callable[..., Any]:
    step = attribute(model, method, type(model).__name__)
    return model if method == "forward" else step


class FlatModule(nn.Module):
    """Takes the tensors named in `arguments`. Returns the step's outputs in its own order, and then `state`."""

    def __init__(
        self, model: nn.Module, method: str, calling: Calling, reset: str | None = None, start: Start | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.method = method
        self.calling = calling
        self.training = False
        self.paired: Collection[str] | None = None
        """If complex tensors cross as real ones with a last axis of 2, the arguments that are complex."""
        self.expected = Expected()
        self.in_place: Collection[str] = ()
        """The state that the step updates in place, and does not return."""
        self.start = start or Start(model)
        self._reset = reset
        self.bindings = bindings(Parameters.of(self.step), calling, method)
        self.binding = self.bindings[0]
        self.arrange([*calling.inputs, *self.state_slots])

    @property
    def step(self) -> Callable[..., Any]:
        return step_of(self.model, self.method)

    @property
    def graph(self) -> Graph | None:
        return self.model if isinstance(self.model, OnnxModule) else None

    @property
    def opacity(self) -> str:
        """Why its modules and lines cannot be watched, if so."""
        if self.graph:
            return "the model is an ONNX file, which has no modules"
        if isinstance(self.model, torch.jit.ScriptModule | torch.fx.GraphModule):
            return "the model is TorchScript or an exported program, whose modules cannot be watched"
        return ""

    @property
    def state_slots(self) -> dict[str, KeyPath]:
        """The state as the case gives it, in call order."""
        slots = (slot for argument in self.binding.arguments for slot in argument.slots.items())
        return {name: keys for name, keys in slots if name not in self.calling.inputs}

    @property
    def call_order(self) -> list[str]:
        """The tensors and constants, as the step's parameters stand."""
        return [name for slot in self.binding.parameters for name in self.tensors_in(slot) or [slot]]

    def tensors_in(self, slot: str) -> list[str]:
        """Its own name, unless it is a constant, or state that starts as None and goes on as any number of tensors."""
        if slot in self.calling.nestings:
            nesting = self.calling.nestings[slot]
            return list(nesting.slots) if nesting else []
        return [] if slot in self.calling.constants else [slot]

    def arrange(self, slots: Iterable[str]) -> None:
        """Take the tensors, and return the state, in this order."""
        names = [name for slot in slots for name in self.tensors_in(slot)]
        self.arguments = tuple(dict.fromkeys(names))
        self.state = tuple(name for name in self.arguments if name not in self.calling.inputs)

    def view(self, **attributes: Any) -> Self:
        """A view of the same model."""
        view = copy(self)
        vars(view).update(attributes)
        return view

    def nesting(self, nestings: Mapping[str, Argument | None]) -> Self:
        """A view in which the state that starts as None has these forms."""
        view = self.view(calling=replace(self.calling, nestings=nestings))
        view.arrange(view.binding.parameters)
        return view

    def reset_stream(self) -> None:
        """Make the model as it was before any call."""
        self.start.restore()
        if self._reset:
            with torch.no_grad():
                attribute(self.model, self._reset, type(self.model).__name__)()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, state = self.results(dict(zip(self.arguments, tensors, strict=True)))
        flat = (*(tensor for _, tensor in outputs), *(tensor for _, tensor in state))
        return flat if self.paired is None else tuple(torch.view_as_real(y) if y.is_complex() else y for y in flat)

    def run(self, values: Mapping[str, Any]) -> Any:
        """The step's own result. A slot that starts as None may be given as that, in place of its tensors."""
        return self.run_and_read_back(values, ())[0]

    def run_and_read_back(self, values: Mapping[str, Any], names: Collection[str]) -> tuple[Any, dict[str, Tensor]]:
        """Also the tensors that the step leaves in these slots of its arguments."""
        values = {**self.calling.constants, **values}
        for name in self.paired or ():
            values[name] = torch.complex(values[name][..., 0], values[name][..., 1])
        for name in self.in_place:  # A converted graph leaves its inputs alone.
            values[name] = values[name].clone()
        for slot, nesting in self.calling.nestings.items():
            if slot not in values:
                values[slot] = nesting.filled(values) if nesting else None
        values |= {name: copy(default) for name, default in self.calling.defaults.items() if values[name] is None}
        arguments = self.binding.arguments
        filled = [argument.filled(values) for argument in arguments]
        result = self.binding.call_with(self.step, filled)
        left: dict[str, Tensor] = {}
        for argument, given in zip(arguments, filled, strict=True) if names else ():
            left |= {name: x for name, x in argument.read(given).items() if name in names and torch.is_tensor(x)}
        return result, left

    def results(self, values: Mapping[str, Any], find_state: StateFinder | None = None) -> tuple[Results, Results]:
        """The outputs and the next state, each tensor with its place in the step's result.

        A caller that runs many steps may give a `find_state` that remembers its answers.
        """
        result, left = self.run_and_read_back(values, self.in_place)
        results = leaves(result, "the model's result")
        found = (find_state or self.find_state)(tuple(keys for keys, _ in results))
        state = {name: results[index] for name, index in found.items()} | {name: ((), x) for name, x in left.items()}
        if len(state) < len(self.state) or not (results or state):
            raise EquivError(
                f"the model returns {len(results)} tensor(s), and the state has {len(self.state)}; a step returns "
                "its outputs, then all of its next state, but for what it updates in place from its first call on"
            )
        outputs = [result for index, result in enumerate(results) if index not in found.values()]
        return outputs, [state[name] for name in self.state]

    def find_state(self, paths: Sequence[KeyPath]) -> dict[str, int]:
        returned = {name: keys for name, keys in self.state_keys.items() if name not in self.in_place}
        return find_state(paths, returned, self.expected)

    @property
    def state_keys(self) -> dict[str, list[KeyPath]]:
        """In call order, the keys under which a step may return each tensor of the state."""
        keys = {}
        for slot, place in self.state_slots.items():
            nesting = self.calling.nestings.get(slot)
            for name in self.tensors_in(slot):
                keys[name] = self.keys_of(slot, (*place, *nesting.slots[name][1:]) if nesting else place)
        return keys

    def keys_of(self, slot: str, place: KeyPath) -> list[KeyPath]:
        """Those of the state at this place of a slot."""
        first, *rest = place
        endings = [(first, *rest), (next_name(first), *rest)]
        if self.calling.nested is not None and first == STATE:
            endings += [(self.binding.parameters[slot], *rest), tuple(rest)]
        return endings
