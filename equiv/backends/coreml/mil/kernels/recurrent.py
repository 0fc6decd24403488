"""Recurrent layers. `x` is [time, batch, features]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array

State = tuple[Array, ...]
"""The hidden state, and for an LSTM then the cell."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def function(name: str) -> Callable[[Array], Array]:
    if name.lower() not in ACTIVATIONS:
        raise NotImplementedError(f"the operator's definition does not give the constants of the activation {name}")
    return ACTIVATIONS[name.lower()]


def project(x: Array, weight: Array, bias: Array | None) -> Array:
    return np.asarray(x @ weight.T if bias is None else x @ weight.T + bias)


def scan(step: Callable[..., State], frames: Array, state: State, direction: str, output_sequence: Array) -> State:
    """The hidden state at every frame, in the frames' order, or only the one computed last; then the final state."""
    hidden = np.empty((len(frames), *state[0].shape), frames.dtype)
    for t in range(len(frames))[:: -1 if direction == "reverse" else 1]:
        state = step(frames[t], *state)
        hidden[t] = state[0]
    return hidden if output_sequence else state[0][None], *state


@kernel
def rnn(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    direction: str,
    output_sequence: Array,
    activation: str,
    bias: Array | None = None,
) -> State:
    def step(frame: Array, h: Array) -> State:
        return (function(activation)(frame + h @ weight_hh.T),)

    return scan(step, project(x, weight_ih, bias), (initial_h,), direction, output_sequence)


@kernel
def gru(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    direction: str,
    output_sequence: Array,
    recurrent_activation: str,
    activation: str,
    bias: Array | None = None,
    reset_after: Array | None = None,
    input_bias: Array | None = None,
) -> State:
    if reset_after or input_bias is not None:
        raise NotImplementedError("the operator's definition gives no formula for 'reset_after' and 'input_bias'")
    gate = function(recurrent_activation)

    def step(frame: Array, h: Array) -> State:
        (xr, xo, xz), (hr, ho, hz) = np.split(frame, 3, -1), np.split(h @ weight_hh.T, 3, -1)
        keep = gate(xz + hz)
        return ((1 - keep) * function(activation)(xo + gate(xr + hr) * ho) + keep * h,)

    return scan(step, project(x, weight_ih, bias), (initial_h,), direction, output_sequence)


@kernel
def lstm(x: Array, initial_h: Array, initial_c: Array, direction: str, **inputs: Any) -> State:
    own = {name: value for name, value in inputs.items() if not name.endswith("_back")}
    if direction != "bidirectional":
        return one_way_lstm(x, initial_h, initial_c, direction, **own)
    back = own | {name: inputs.get(f"{name}_back") for name in ("weight_ih", "weight_hh", "bias", "peephole")}
    h, c = np.split(initial_h, 2, -1), np.split(initial_c, 2, -1)
    halves = one_way_lstm(x, h[0], c[0], "forward", **own), one_way_lstm(x, h[1], c[1], "reverse", **back)
    return tuple(np.concatenate(pair, -1) for pair in zip(*halves, strict=True))


def one_way_lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    direction: str,
    weight_ih: Array,
    weight_hh: Array,
    output_sequence: Array,
    recurrent_activation: str,
    cell_activation: str,
    activation: str,
    bias: Array | None = None,
    peephole: Array | None = None,
    clip: Array | None = None,
) -> State:
    gate, candidate, squash = map(function, (recurrent_activation, cell_activation, activation))
    peep_i, peep_f, peep_o = (0, 0, 0) if peephole is None else peephole.reshape(3, -1)

    def step(frame: Array, h: Array, c: Array) -> State:
        i, f, o, z = (frame + h @ weight_hh.T).reshape(len(h), 4, -1).swapaxes(0, 1)
        c = gate(f + peep_f * c) * c + gate(i + peep_i * c) * candidate(z)
        if clip is not None:
            c = np.clip(c, -clip, clip)
        return gate(o + peep_o * c) * squash(c), c

    return scan(step, project(x, weight_ih, bias), (initial_h, initial_c), direction, output_sequence)
