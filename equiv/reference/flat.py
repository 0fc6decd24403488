"""A user's step as a module that takes and returns plain tensors, which is all that exporters agree on."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from equiv.records.errors import EquivError
from equiv.reference.building import snapshot
from equiv.torch_internals import pytree
from equiv.usercode import attribute

KeyPath = tuple[Any, ...]


def leaves(tree: Any, described: str) -> list[tuple[KeyPath, torch.Tensor]]:
    """The tensors of any nesting of tuples, lists, dicts and dataclasses, each with its keys."""
    found = []
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        keys = tuple(getattr(entry, dataclasses.fields(entry)[0].name) for entry in path)  # type: ignore[arg-type]
        if isinstance(leaf, torch.Tensor):
            found.append((keys, leaf))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            pytree.register_dataclass(type(leaf), serialized_type_name=f"{type(leaf).__name__}{id(type(leaf))}")
            return leaves(tree, described)
        elif leaf is not None:
            where = f" at {'.'.join(map(str, keys))}" if keys else ""
            raise EquivError(
                f"{described} holds a {type(leaf).__name__}{where}, and a converted graph passes only tensors; "
                "wrap the model in a module that takes and returns tensors"
            )
    return found


def parameters(step: Any) -> inspect.Signature:
    step = step.forward if isinstance(step, nn.Module) else step
    if not isinstance(step, torch.ScriptMethod):
        return inspect.signature(step)
    return inspect.Signature(
        [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in step.schema.arguments[1:]
        ]
    )


def required(step: Any) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, p in parameters(step).parameters.items() if p.kind in kinds and p.default is p.empty]


@dataclasses.dataclass(frozen=True)
class Calling:
    """How flat tensors become a step's arguments."""

    inputs: Sequence[str]
    """In call order, constants among them."""
    constants: Mapping[str, Any]
    state: Sequence[str]
    nested: Any = None
    """An example of state from a function. Without it, the state is one argument a tensor."""


class FlatModule(nn.Module):
    def __init__(self, model: nn.Module, method: str, calling: Calling, reset: str | None = None) -> None:
        super().__init__()
        self.model = model
        self.method = method
        self.calling = calling
        self.training = False
        self._reset = reset
        self._restore = snapshot(model)
        self._spare = len(required(self.step)) - len(calling.inputs)
        nested = leaves(calling.nested, "the initial state")
        self._state_keys = [keys for keys, _ in nested] or [(name,) for name in calling.state]
        self._check_arguments()

    @property
    def step(self) -> Callable[..., Any]:
        step = attribute(self.model, self.method, type(self.model).__name__)
        return self.model if self.method == "forward" else step

    def reset_stream(self) -> None:
        """Make the model as it was before any call."""
        self._restore()
        if self._reset:
            with torch.no_grad():
                attribute(self.model, self._reset, type(self.model).__name__)()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        remaining = iter(tensors)
        constants = self.calling.constants
        inputs = [constants[name] if name in constants else next(remaining) for name in self.calling.inputs]
        results = leaves(self.step(*inputs, *self._state_arguments(list(remaining))), "the model's result")
        split = len(results) - len(self.calling.state)
        if split < 0 or not results:
            raise EquivError(
                f"the model returns {len(results)} tensor(s), and the state has {len(self.calling.state)}; "
                "a step returns its outputs, then all of its next state"
            )
        return (*(tensor for _, tensor in results[:split]), *self._in_state_order(results[split:]))

    def _state_arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if self.calling.nested is None:
            return tensors
        remaining = iter(tensors)
        state = pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), self.calling.nested)
        if self._spare <= 1:
            return [state]
        children = list(state.values()) if isinstance(state, dict) else state
        return children if isinstance(children, list | tuple) and self._spare != len(tensors) else tensors

    def _in_state_order(self, results: list[tuple[KeyPath, torch.Tensor]]) -> list[torch.Tensor]:
        """By position, unless the state comes back in a dict with its own keys in another order."""
        named = [[tensor for keys, tensor in results if keys[-len(own) :] == own] for own in self._state_keys]
        by_name = all(any(isinstance(key, str) for key in own) for own in self._state_keys)
        if by_name and all(len(matches) == 1 for matches in named):
            return [matches[0] for matches in named]
        return [tensor for _, tensor in results]

    def _check_arguments(self) -> None:
        state = self._state_arguments(self.calling.state)
        given = [*self.calling.inputs, *(part if isinstance(part, str) else "state" for part in state)]
        signature = parameters(self.step)
        try:
            signature.bind(*given)
        except TypeError as error:
            raise EquivError(
                f"the step's signature does not fit: {error}.\n"
                f"  {self.method} takes: ({', '.join(signature.parameters)})\n"
                f"  the case gives: ({', '.join(given)})\n"
                "Change 'inputs' or 'state', name another 'method', or bridge a variant with an 'adapter'."
            ) from None
