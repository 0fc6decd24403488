"""Recurrent layers. `x` is [time, batch, features].

Where a definition is silent or ambiguous, these do what coremltools' own tests expect of Apple's runtime.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from equiv.backends.coreml.mil.kernels.registry import kernel
from equiv.records.tensors import Array

State = tuple[Array, ...]
"""The hidden state, and for an LSTM then the cell."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "scaled_tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def function(name: str) -> Callable[[Array], Array]:
    return ACTIVATIONS[name.lower().replace("sigmoid_hard", "hard_sigmoid")]


def project(x: Array, weight: Array, bias: Array | None) -> Array:
    return np.asarray(x @ weight.T if bias is None else x @ weight.T + bias)


def scan(step: Callable[..., State], frames: Array, state: State, direction: str, output_sequence: Array) -> State:
    """The hidden state at every frame, in the order of computation, or only the last; then the final state."""
    hidden = np.empty((len(frames), *state[0].shape), frames.dtype)
    for t, frame in enumerate(frames[::-1] if direction == "reverse" else frames):
        state = step(frame, *state)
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
    gate, candidate = function(recurrent_activation), function(activation)
    wr, wo, wz = np.split(weight_hh.T, 3, -1)

    def step(frame: Array, h: Array) -> State:
        xr, xo, xz = np.split(frame, 3, -1)
        reset, keep = gate(xr + h @ wr), gate(xz + h @ wz)
        # Unlike in PyTorch, the reset gate comes before the weights.
        return ((1 - keep) * candidate(xo + (reset * h) @ wo) + keep * h,)

    return scan(step, project(x, weight_ih, bias), (initial_h,), direction, output_sequence)


@kernel
def lstm(x: Array, initial_h: Array, initial_c: Array, direction: str, **inputs: Any) -> State:
    own = {name: value for name, value in inputs.items() if not name.endswith("_back")}
    if direction != "bidirectional":
        return one_way_lstm(x, initial_h, initial_c, direction, **own)
    back: dict[str, Any] = own | {
        name: inputs.get(f"{name}_back") for name in ("weight_ih", "weight_hh", "bias", "peephole")
    }
    h, c = np.split(initial_h, 2, -1), np.split(initial_c, 2, -1)
    forward = one_way_lstm(x, h[0], c[0], "forward", **own)
    hidden, *final = one_way_lstm(x, h[1], c[1], "reverse", **back)
    return tuple(np.concatenate(pair, -1) for pair in zip(forward, (hidden[::-1], *final), strict=True))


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
