"""State that a model keeps inside, which OpenVINO calls variables."""

from collections.abc import Collection
from typing import Any

import numpy as np
import openvino as ov

from equiv.records.tensors import Arrays, Signature, next_name
from equiv.sessions.contract import Declared


class Variables:
    """If the case has state that is no input of the model, each variable is shown as `h` and `next_h`.

    Otherwise they stay hidden, as the state of a reference with `reset` does.
    """

    def __init__(self, model: Any, signature: Signature, inputs: Collection[str]) -> None:
        results = {port.name for port in signature.outputs}
        unfed = [port.name for port in signature.inputs if next_name(port.name) in results and port.name not in inputs]
        # `apply_make_stateful_transformation` names a variable by joining the names of its input and its output.
        joined = {name + next_name(name): name for name in unfed}
        variables = [variable.get_info() for variable in model.get_variables()] if unfed else []
        self._names = {info.variable_id: joined.get(info.variable_id, info.variable_id) for info in variables}
        declared = {self._names[info.variable_id]: _declared(info) for info in variables}
        self.shown = {name: declared[name] for name in (*unfed, *declared) if name in declared}
        self._held: Arrays = {}

    def reset(self, request: Any) -> None:
        request.reset_state()
        self._held = {}

    def write(self, request: Any, feed: Arrays) -> None:
        """Only what the model does not already hold, so that it carries its state as it will when it is shipped."""
        for name, state in self._states(request).items():
            if name not in self._held or not np.array_equal(self._held[name], feed[name]):
                state.state = ov.Tensor(np.array(feed[name], order="C"))

    def read(self, request: Any) -> Arrays:
        self._held = {name: np.array(state.state.data) for name, state in self._states(request).items()}
        return {next_name(name): values.copy() for name, values in self._held.items()}

    def _states(self, request: Any) -> dict[str, Any]:
        return {self._names[state.name]: state for state in request.query_state() if state.name in self._names}


def _declared(info: Any) -> Declared:
    return Declared(None if info.data_type.is_dynamic() else np.dtype(info.data_type.to_dtype()).name)
