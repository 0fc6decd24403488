"""How each kind of operator errs on a correct runtime."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equiv.calibrate.noise import SINGLE, Noise, add, is_float, read
from equiv.compare.measure import MASK
from equiv.records.tensors import Array

Call = Callable[..., Any]
"""The operator with its keyword arguments bound."""
Rule = Callable[[Noise, Call, Sequence[Any]], Any]

APPROXIMATION = 1.0
"""The absolute error of an approximated activation, in float32 roundings."""


def _floats(result: Any) -> list[Tensor]:
    return [item for item in (result if isinstance(result, tuple | list) else (result,)) if is_float(item)]


def _jitter(noise: Noise, tensor: Tensor, deviation: float) -> None:
    values = read(tensor)
    add(tensor, values, noise.relative(values, deviation))


def _jittered(noise: Noise, value: Any, terms: float = 0) -> Any:
    """A copy of an argument with the error of a sum. Put there, it comes out in proportion to the terms."""
    if not is_float(value):
        return value
    copy = value.clone()
    _jitter(noise, copy, noise.summing(value, terms))
    return copy


def _rounded(noise: Noise, result: Any, terms: float = 0) -> Any:
    for tensor in _floats(result):
        _jitter(noise, tensor, noise.summing(tensor, terms))
    return result


def _approximation(noise: Noise, tensor: Tensor) -> float:
    return APPROXIMATION * noise.rounding(tensor)


def is_exact(noise: Noise, values: Array) -> Array:
    """Small whole numbers (counts, lengths, positions) and masks, which every runtime gets exactly."""
    whole: Array = np.rint(values) == values
    if np.count_nonzero(whole):
        whole = whole & (
            (np.abs(values) * noise.format.unit <= min(2**-4 + noise.format.unit * 2**11, 1)) | (values.real <= MASK)
        )
    return whole


def arithmetic(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """One correctly rounded operation, which a runtime may still fuse, fold or reorder."""
    result = call(*args)
    if is_float(result):
        values = read(result)
        add(result, values, noise.relative(values, noise.rounding(result)) * ~is_exact(noise, values))
    return result


def cast(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """A runtime may skip a cast to a narrower float, or round its ties the other way."""
    result = call(*args)
    if is_float(result) and result.dtype != args[0].dtype and result.itemsize < 4:
        return arithmetic(noise, lambda: result, ())
    return result


def function(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """Good to a few roundings, of a slightly different argument. Also the rule for operators that have no other."""
    return _rounded(noise, call(*(_jittered(noise, arg) if i == 0 else arg for i, arg in enumerate(args))))


def power(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """Computed as exp(y log x), so the error grows with the logarithm of the result. Squares are products."""
    if isinstance(args[1], int | float) and args[1] in (1, 2):
        return arithmetic(noise, call, args)
    result = call(*args)
    if is_float(result):
        values = read(result)
        growth = 1 + np.abs(np.log(np.abs(values))) * (SINGLE.unit / noise.format.unit / 2)
        add(result, values, noise.relative(values, noise.rounding(result)) * growth)
    return result


def bounded(low: float = -math.inf, high: float = math.inf) -> Rule:
    """Approximated to an absolute error, however small the result. It stays within its range."""

    def rule(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
        result = call(*args)
        for tensor in _floats(result)[:1]:
            values = read(tensor)
            add(tensor, values, noise.draw(values, _approximation(noise, tensor)) * _reach(noise, values))
            if not tensor.is_complex():
                tensor.clamp_(low, high)
        return result

    return rule


def _reach(noise: Noise, values: Array) -> Array:
    """What an activation's error is in proportion to. Half precision rounds a result that was found in float32."""
    return np.maximum(np.abs(values), max(SINGLE.unit / noise.format.unit, noise.format.tiny))  # type: ignore[no-any-return]


def periodic(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """Reducing a large angle costs a rounding of the angle."""
    return bounded(-1, 1)(noise, call, (_jittered(noise, args[0]), *args[1:]))


def gated(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """The input times a bounded activation."""
    gate = np.abs(read(args[0]))
    result = call(*args)
    values = read(result)
    if gate.shape != values.shape:  # GLU gates one half with the other.
        gate = np.split(gate, 2, args[1] if len(args) > 1 else -1)[0]
    scale = np.maximum(gate * (SINGLE.unit / noise.format.unit), np.abs(values))
    add(result, values, noise.relative(scale, math.sqrt(2) * noise.rounding(result)))
    return result


def product(operand: int, terms: Callable[[Sequence[Any]], float]) -> Rule:
    """Sums of products. Terms that cancel are covered through the operand, those that add up through the result."""

    def rule(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
        count = terms(args) / 2
        shaken = [_jittered(noise, arg, count) if i == operand else arg for i, arg in enumerate(args)]
        return _rounded(noise, call(*shaken), count)

    return rule


def convolution(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    weight = args[1]
    result = product(0, lambda _: weight.numel() / max(len(weight), 1))(noise, call, args)
    if weight.shape[2:] == (3, 3) and max(weight.shape[:2]) > 8 and weight.shape[1] > 1 and is_float(result):
        # Winograd's method spreads the error of large values over their tile.
        nearby = torch.nn.functional.max_pool2d(result.abs().float().mean(-3, keepdim=True), 7, 1, 3)
        values = read(result)
        add(result, values, noise.draw(values, WINOGRAD * SINGLE.unit) * read(nearby))
    return result


WINOGRAD = 40


def reduction(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    if not is_float(args[0]):
        return arithmetic(noise, call, args)
    result = call(*args)
    if not (tensors := _floats(result)):
        return result
    if is_exact(noise, read(args[0])).all():
        return arithmetic(noise, lambda: result, ())
    terms = args[0].numel() / max(tensors[0].numel(), 1)
    return _rounded(noise, call(_jittered(noise, args[0], terms / 2), *args[1:]), terms)


def scan(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """Each partial sum inherits the errors of those before it."""
    result = call(*args)
    if is_float(result) and result.ndim and not is_exact(noise, values := read(result)).all():
        inherited = noise.relative(values, noise.rounding(result)).cumsum(args[1])
        add(result, values, inherited * (SINGLE.unit / noise.format.unit))
        _rounded(noise, result)
    return result


def normalization(terms: Callable[[Sequence[Any]], float]) -> Rule:
    """The error of the mean is in proportion to the input, which matters when the mean dwarfs the deviation."""

    def rule(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
        return _rounded(noise, call(_jittered(noise, args[0], terms(args) / 4), *args[1:]))

    return rule


def softmax(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    result = call(*args)
    values = read(result)
    growth = 1 - np.log(values) * (SINGLE.unit / noise.format.unit / 4)
    add(result, values, noise.relative(values, noise.summing(result, _along(args) / 4)) * growth)
    return result


def log_softmax(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """The logarithm turns the relative error of the softmax into an absolute one."""
    result = call(*args)
    values = read(result)
    errors = noise.draw(values, noise.summing(result, _along(args) / 4))
    add(result, values, errors + noise.relative(values, noise.rounding(result)))
    return result


def _along(args: Sequence[Any]) -> int:
    return int(args[0].shape[args[1]]) if args[0].ndim else 1


def attention(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    query, key, value, *rest = args
    keys = key.shape[-2]
    result = call(_jittered(noise, query, query.shape[-1]), key, _jittered(noise, value, keys), *rest)
    return _rounded(noise, result, keys / 2)


def recurrence(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """A whole recurrent layer or cell, whose gates are bounded activations of sums."""
    signal, state, *rest = args
    if not is_float(signal) or (isinstance(state, Tensor) and not is_float(state)):  # A packed sequence.
        return NotImplemented
    hidden = (state if isinstance(state, Tensor) else state[0]).shape[-1]
    state = (
        _jittered(noise, state, hidden) if isinstance(state, Tensor) else [_jittered(noise, s, hidden) for s in state]
    )
    result = call(_jittered(noise, signal, signal.shape[-1]), state, *rest)
    for tensor in _floats(result):
        values = read(tensor)
        add(tensor, values, noise.draw(values, 2 * _approximation(noise, tensor)) * _reach(noise, values))
    return result


def fused(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
    """Many sums in one call, in an order that is not ours to see: transforms, solvers, whole layers."""
    terms = max(args[0].shape[-2:], default=1) if is_float(args[0]) else 1
    result = call(_jittered(noise, args[0], terms), *args[1:])
    for tensor in _floats(result):
        if tensor.numel() and tensor.ndim:
            values = read(tensor)
            level = np.sqrt(np.mean(np.abs(values) ** 2, -1, keepdims=True))
            add(tensor, values, noise.draw(values, noise.summing(tensor, terms)) * level)
    return result


def overwriting(rule: Rule) -> Rule:
    """The rule for an operator's in-place form, which must write to its own first argument and not to a copy."""

    def in_place(noise: Noise, call: Call, args: Sequence[Any]) -> Any:
        if rule is function or rule is reduction or rule is fused or rule is periodic:
            return _rounded(noise, call(*args))
        return rule(noise, lambda _, *rest: call(args[0], *rest), args)

    return in_place
