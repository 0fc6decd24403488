"""The PyTorch model as a runner for the step loop."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from equiv.case import Case
from equiv.records.tensors import Array, Arrays
from equiv.reference.building import build, located, seed_everything
from equiv.reference.flat import Calling, FlatModule, leaves, parameters, required
from equiv.reference.provenance import weights_digest
from equiv.stream.inputs import Inputs
from equiv.usercode import attribute, resolve


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy, since the model may write to the original later."""
    tensor = tensor.detach().cpu()
    return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(), order="C")


def to_torch(arrays: Iterable[Array]) -> list[torch.Tensor]:
    """Copies, since the model may change its arguments in place."""
    return [torch.from_numpy(np.array(array, order="C")) for array in arrays]


def call(module: FlatModule, arguments: Iterable[Array]) -> list[Array]:
    with torch.no_grad():
        return [to_numpy(result) for result in module(*to_torch(arguments))]


class TorchReference:
    """A `Reference` that is a PyTorch model."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._model = build(case, case.model, ("model",))
        self.inputs = tuple(case.tensor_inputs)
        self.outputs = tuple(case.outputs)
        nested = self._nested_state(case.sizes | next(iter(case.schedules.values())).sizes)
        self.state = tuple(case.state_tensors if nested is None else self._named(nested))
        calling = Calling(tuple(case.inputs), case.constants, self.state, nested)
        with located(case, ("model",)):
            self.module = FlatModule(self._model, case.model.method, calling, case.model.reset)

    def initial_state(self, inputs: Inputs) -> Arrays:
        if isinstance(self.case.state, dict):
            return inputs.initial_state(self.case.state)
        return self._named(self._nested_state(inputs.sizes))

    def reset(self) -> None:
        seed_everything(self.case.seed)
        with located(self.case, ("model", "reset")):
            self.module.reset_stream()

    def __call__(self, arguments: Arrays, /) -> Arrays:
        for name in self.inputs:
            if name not in arguments:
                problem = "its values end before the schedule does, and the host gave none; shorten the schedule"
                raise self.case.mistake(("inputs", name), problem)
        with located(self.case, ("model",)):
            results = call(self.module, (arguments[name] for name in (*self.inputs, *self.state)))
        count = len(results) - len(self.state)
        if count < len(self.case.outputs):
            problem = f"this names {len(self.case.outputs)}, but the model returns {count} tensor(s) before its state"
            raise self.case.mistake(("outputs",), problem + "; list only the tensors that are not state")
        self.outputs = (*self.case.outputs, *(f"output.{n}" for n in range(len(self.case.outputs), count)))
        if len({*self.outputs, *self.state}) < len(results):
            raise self.case.mistake(("outputs",), "one of these names is already another tensor's; rename it")
        return dict(zip((*self.outputs, *self.state), results, strict=True))

    def weights_digest(self) -> str:
        self.reset()
        return weights_digest(self.module)

    def _nested_state(self, sizes: Mapping[str, int]) -> Any:
        source = self.case.state
        if isinstance(source, dict):
            return None
        with located(self.case, ("state",)):
            make = (
                attribute(self._model, source, "the model") if isinstance(source, str) else resolve(source, self.case)
            )
        arguments: dict[str, Any] = {n: sizes[n.lower()] for n in parameters(make).parameters if n.lower() in sizes}
        unknown = [name for name in required(make) if name not in arguments]
        if unknown and not isinstance(source, str):
            arguments[unknown.pop(0)] = self._model
        if unknown:
            raise self.case.mistake(("state",), f"this needs '{unknown[0]}'; add 'sizes: {{{unknown[0]}: N}}'")
        seed_everything(self.case.seed)
        with torch.no_grad():
            state = make(**arguments)
        if not self._named(state):
            raise self.case.mistake(("state",), "this returns no tensor; a cache that starts empty has size 0")
        return state

    def _named(self, nested: Any) -> Arrays:
        with located(self.case, ("state",)):
            found = leaves(nested, "the initial state")
        return {".".join(map(str, ("state", *keys))): to_numpy(tensor) for keys, tensor in found}
