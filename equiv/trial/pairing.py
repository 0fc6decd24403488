"""A loaded model as a runner that speaks the case's names. Nothing is paired by guesswork."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from equiv.backends import Declared, Session
from equiv.records.errors import EquivError, StageError
from equiv.records.tensors import Array, Arrays, next_name
from equiv.stream.files import convert
from equiv.trial.bridge import Bridge, tensors_of
from equiv.trial.conversion import Graph
from equiv.trial.judging import is_ignored


class PairedRunner:
    """A result that the case has no name for keeps the graph's, so that it can be reported."""

    def __init__(self, session: Session, graph: Graph, bridge: Bridge, state: Iterable[str]) -> None:
        self.state = (*state, *bridge.target.state)
        self._session = session
        self._bridge = bridge
        self._target = target = bridge.target
        self._inputs = {**target.names, **graph.inputs}
        # State that is renamed may come back under either name.
        self._outputs = {new: name for name, new in {**target.names, **graph.outputs}.items()}

    def reset(self) -> None:
        self._session.reset()

    def __call__(self, arguments: Arrays, /) -> Arrays:
        offered = self._bridge.inputs(arguments)
        feed = {self._inputs.get(name, name): values for name, values in offered.items()}
        self._check_inputs(offered, feed)
        raw = self._session.run({name: self._fit(name, feed[name], of) for name, of in self._session.inputs.items()})
        results = self._bridge.outputs({self._outputs.get(name, name): values for name, values in raw.items()})
        state = {name: results.pop(next_name(name)) for name in self.state if next_name(name) in results}
        # An output that merely shares a state's name is not its next value.
        return {f"{name} (output)" if name in self.state else name: v for name, v in results.items()} | state

    def _check_inputs(self, offered: Mapping[str, Any], feed: Mapping[str, Any]) -> None:
        taken = self._session.inputs
        lacking = [name for name in taken if name not in feed]
        # An exporter drops an input that is never read, but in a ready-made model that may be the very fault.
        unread = [name for name in tensors_of(offered) if self._inputs.get(name, name) not in taken]
        if lacking or (self._target.artifact and not all(is_ignored(self._target, name) for name in unread)):
            raise StageError(
                "load",
                "the inputs do not pair up.\n"
                f"  the case gives:     {', '.join(feed)}\n"
                f"  the artifact takes: {', '.join(taken)}\n"
                "Rename with 'names: {case name: artifact name}', leave one out with 'ignore', declare state that "
                "only the artifact has under this backend's 'state', or write an 'adapter'.",
            )

    def _fit(self, name: str, value: Any, declared: Declared) -> Array:
        values = np.asarray(value)
        shape = declared.shape
        if self._target.artifact and shape is not None:
            sizes = zip(shape, values.shape, strict=False)
            if values.size == 1 and not values.ndim and set(shape) <= {1}:
                values = values.reshape([1] * len(shape))
            elif len(shape) != values.ndim or any(size not in (None, actual) for size, actual in sizes):
                wanted = ", ".join("any" if size is None else str(size) for size in shape)
                raise EquivError(
                    f"the case gives '{name}' the shape {list(values.shape)}, and the artifact takes [{wanted}]. "
                    "Bridge another layout with an 'adapter', or another window with this backend's 'left' and 'right'."
                )
        if declared.dtype is None:
            return values
        return convert(values, declared.dtype, f"the model takes '{name}' in that type")
