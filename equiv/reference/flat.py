"""A user's step as a module that takes and returns plain tensors, which is all that exporters agree on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from equiv.records.errors import EquivError
from equiv.records.tensors import next_name
from equiv.reference.building import snapshot
from equiv.reference.calling import STATE, Argument, Calling, bindings
from equiv.reference.parameters import Parameters
from equiv.reference.trees import KeyPath, ends_with, has_words, leaves
from equiv.usercode import attribute

__all__ = ["Calling", "FlatModule", "step_of"]

Results = list[tuple[KeyPath, Tensor]]


def step_of(model: nn.Module, method: str) -> Callable[..., Any]:
    step = attribute(model, method, type(model).__name__)
    return model if method == "forward" else step


class FlatModule(nn.Module):
    """Takes the tensors named in `arguments`. Returns the step's outputs in its own order, and then `state`."""

    def __init__(self, model: nn.Module, method: str, calling: Calling, reset: str | None = None) -> None:
        super().__init__()
        self.model = model
        self.method = method
        self.calling = calling
        self.training = False
        self.paired: Collection[str] | None = None
        """If complex tensors cross as real ones with a last axis of 2, the arguments that are complex."""
        self._reset = reset
        self._restore = snapshot(model)
        self._bindings = bindings(Parameters.of(self.step), calling, method)
        self.binding = self._bindings[0]
        self.arrange([*calling.inputs, *self.state_slots])

    @property
    def step(self) -> Callable[..., Any]:
        return step_of(self.model, self.method)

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

    def having(self, **attributes: Any) -> Self:
        """A view of the same model."""
        view = copy(self)
        vars(view).update(attributes)
        return view

    def nesting(self, nestings: Mapping[str, Argument | None]) -> Self:
        """A view in which the state that starts as None has these forms."""
        view = self.having(calling=replace(self.calling, nestings=nestings))
        view.arrange(view.binding.parameters)
        return view

    def settle(self, example: Callable[[], Mapping[str, Any]]) -> None:
        """Where the signature allows several ways to call the step, keep the first that runs."""
        if len(self._bindings) == 1:
            return
        for binding in self._bindings:
            self.binding = binding
            self.reset_stream()
            with suppress(Exception), torch.no_grad():
                self.run(example())
                break
        else:
            self.binding = self._bindings[0]  # Its error is the one to show.
        self.reset_stream()

    def reset_stream(self) -> None:
        """Make the model as it was before any call."""
        self._restore()
        if self._reset:
            with torch.no_grad():
                attribute(self.model, self._reset, type(self.model).__name__)()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, state = self.results(dict(zip(self.arguments, tensors, strict=True)))
        flat = (*(tensor for _, tensor in outputs), *(tensor for _, tensor in state))
        return flat if self.paired is None else tuple(torch.view_as_real(y) if y.is_complex() else y for y in flat)

    def run(self, values: Mapping[str, Any]) -> Any:
        """The step's own result. A slot that starts as None may be given as that, in place of its tensors."""
        values = {**self.calling.constants, **values}
        for name in self.paired or ():
            values[name] = torch.complex(values[name][..., 0], values[name][..., 1])
        for slot, nesting in self.calling.nestings.items():
            if slot not in values:
                values[slot] = nesting.filled(values) if nesting else None
        return self.binding.call(self.step, values)

    def results(self, values: Mapping[str, Any]) -> tuple[Results, Results]:
        """The outputs and the next state, each tensor with its place in the step's result."""
        results = leaves(self.run(values), "the model's result")
        if len(results) < len(self.state) or not results:
            raise EquivError(
                f"the model returns {len(results)} tensor(s), and the state has {len(self.state)}; "
                "a step returns its outputs, then all of its next state"
            )
        found = self._find_state([keys for keys, _ in results])
        outputs = [result for index, result in enumerate(results) if index not in found.values()]
        return outputs, [results[found[name]] for name in self.state]

    def state_keys(self, slot: str, place: KeyPath) -> list[KeyPath]:
        """The keys under which a step may return the state at this place of a slot."""
        first, *rest = place
        endings = [(first, *rest), (next_name(first), *rest)]
        if self.calling.nested is not None and first == STATE:
            endings += [(self.binding.parameters[slot], *rest), tuple(rest)]
        return endings

    def _find_state(self, paths: Sequence[KeyPath]) -> dict[str, int]:
        """State that comes back under its own key is that. The rest is the last results, in call order."""
        keyed = {index: keys for index, keys in enumerate(paths) if has_words(keys)}
        found: dict[str, int] = {}
        unnamed = []
        for slot, place in self.state_slots.items():
            nesting = self.calling.nestings.get(slot)
            for name in self.tensors_in(slot):
                endings = self.state_keys(slot, (*place, *nesting.slots[name][1:]) if nesting else place)
                matches = [index for index, keys in keyed.items() if any(ends_with(keys, end) for end in endings)]
                if len(matches) == 1 and matches[0] not in found.values():
                    found[name] = matches[0]
                else:
                    unnamed.append(name)
        others = [index for index in range(len(paths)) if index not in found.values()]
        return found | dict(zip(unnamed, others[len(others) - len(unnamed) :], strict=True))
