"""A module that computes in 16 bits in PyTorch itself, but for what `keep_float32` names."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from equiv.backends.keeping import Function, Keeping, names_in
from equiv.backends.quantizer import covers
from equiv.reference.torch_internals import pytree

IN_PLACE = re.compile(r"[a-z].*_|__setitem__|__i(add|sub|mul|div|truediv|pow)__")


def narrow_weights(module: nn.Module, dtype: torch.dtype, patterns: Sequence[str]) -> None:
    """Of a program's module, in place. One that has a method to keep holds on to its own."""
    wide = [
        (part, name, tensor, tensor.data)
        for path, part in module.get_submodule("model").named_modules(remove_duplicate=False)
        if any(covers(pattern, name) for pattern in patterns for name in names_in(path, part))
        for name, tensor in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
    ]
    module.to(dtype)
    for part, name, tensor, values in wide:
        tensor.data = values
        setattr(part, name, tensor)


@contextmanager
def halving(module: nn.Module, dtype: torch.dtype, patterns: Sequence[str]) -> Iterator[Callable[..., torch.Tensor]]:
    """Call or export a module with narrow weights inside this. It gives what casts an input."""
    if not patterns:
        yield lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor
        return
    with _Casting(module, dtype, patterns).installed():
        yield lambda tensor: tensor  # It is cast where it is read.


class _Casting(Keeping):
    """What the model itself turns into float32 stays so, as it does with nothing kept."""

    movers = Keeping.movers - {"float", "to"}

    def __init__(self, module: nn.Module, dtype: torch.dtype, patterns: Sequence[str]) -> None:
        super().__init__(module, patterns)
        self._dtype = dtype

    def start(self, in_float32: Sequence[Any]) -> None:
        weights = (*self.module.parameters(), *self.module.buffers())
        super().start([*in_float32, *(weight for weight in weights if weight.dtype == torch.float32)])

    def kept(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _call(function, args, kwargs, torch.float32, lambda operand: operand.dtype == self._dtype)

    def other(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _call(function, args, kwargs, self._dtype, lambda operand: id(operand) in self.in_float32)


def _call(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dtype: torch.dtype,
    needs_cast: Callable[[torch.Tensor], bool],
) -> Any:
    """A tensor that is changed in place keeps its type, or the change would go to a copy."""
    changes_first = IN_PLACE.fullmatch(getattr(function, "__name__", "")) and args and torch.is_tensor(args[0])
    target = args[0] if changes_first and args[0].is_floating_point() else None

    def cast(operand: torch.Tensor) -> torch.Tensor:
        if operand is target or not operand.is_floating_point():
            return operand
        if target is not None:
            return operand.to(target.dtype)
        return operand.to(dtype) if needs_cast(operand) else operand

    args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (args, kwargs))
    return function(*args, **kwargs)
