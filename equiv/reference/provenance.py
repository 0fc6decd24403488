"""Digests of what a model is and does."""

import argparse
import hashlib
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.jit import ScriptModule

from equiv.torch_internals import MODULE_MEMBERS, DispatchMode, optimized_execution, pytree, script_source

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic, torch.dtype)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)


def weights_digest(model: nn.Module) -> str:
    leaves = pytree.tree_leaves(list(model.state_dict().values()))
    return hashlib.sha256("|".join(_content(x) if torch.is_tensor(x) else repr(x) for x in leaves).encode()).hexdigest()


def attributes_digest(model: nn.Module) -> str:
    """Covers its weights and plain attributes, also those that it reads only while it is being exported."""
    digest, seen = hashlib.sha256(), {}
    pending: deque[object] = deque([model])
    while pending:
        value = pending.popleft()
        if isinstance(value, _PLAIN):
            digest.update(ascii(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value  # Holding on to it keeps its id unique.
            parts = list(_parts(value))
            digest.update(f"<{type(value).__qualname__} of {len(parts)}>".encode())
            pending += parts
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[object]:
    """What a value is made of, as far as that is the same in every process."""
    match value:
        case torch.Tensor():
            yield _content(value)
        case np.ndarray():
            yield from (str(value.dtype), value.shape)
            yield value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
        case ScriptModule():  # It is converted whole, with the branches that no example takes.
            yield from (script_source(value), list(value.parameters()), list(value.buffers()))
        case nn.Module():
            own = {name: part for name, part in vars(value).items() if name not in _module_plumbing()}
            yield from (own, *(vars(value)[name] for name in MODULE_MEMBERS), list(value.buffers(recurse=False)))
        case Mapping():
            yield from (part for pair in value.items() for part in pair)
        case list() | tuple() | deque():
            yield from value
        case set() | frozenset():
            yield from sorted(ascii(member) for member in value if isinstance(member, _PLAIN))
        case partial():
            yield from (value.func, value.args, value.keywords)
        case MethodType():
            yield from (value.__func__, value.__self__)
        case FunctionType():
            yield from (value.__qualname__, value.__defaults__, inspect.getclosurevars(value).nonlocals)
        case type() | ModuleType():
            yield value.__name__
        case _ if isinstance(value, _NAMESPACES) or not _is_pythons(type(value)):
            yield getattr(value, "__dict__", None)


def _is_pythons(kind: type) -> bool:
    """Loggers, locks and the like lead to all the rest of a process."""
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


@cache
def _module_plumbing() -> set[str]:
    return set(vars(nn.Module())) - {"training"}


def operators_digest(module: nn.Module, calls: Iterable[Sequence[torch.Tensor]]) -> str:
    """Covers the operators that these calls execute, and the tensors that they read."""
    operators = _Operators(_content)
    operators.number([*module.parameters(), *module.buffers()])  # Their content is the other digest's business.
    for arguments in calls:
        with torch.no_grad(), operators:
            operators.note(module(*arguments))
    return operators.digest.hexdigest()


def computation_digest(module: nn.Module, calls: Iterable[Sequence[torch.Tensor]]) -> str:
    """Covers the operators that these calls execute, and how large the weights are. Last bits do not change it."""
    operators = _Operators(_magnitude)
    operators.note([*module.parameters(), *module.buffers()])
    for arguments in calls:
        operators.number(arguments)
        with torch.no_grad(), optimized_execution(False), operators:
            module(*arguments)
    return operators.digest.hexdigest()


class _Operators(DispatchMode):
    """Digests each operator with its arguments: the description of a tensor from outside, the origin of any other."""

    def __init__(self, describe: Callable[[torch.Tensor], str]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._origins = torch.utils.weak.WeakIdKeyDictionary()
        self._count = 0
        self._describe = describe

    def note(self, value: Any) -> None:
        for leaf in pytree.tree_leaves(value):
            if torch.is_tensor(leaf) and leaf not in self._origins:
                self._origins[leaf] = self._describe(leaf)
            self.digest.update(f"{self._origins[leaf] if torch.is_tensor(leaf) else leaf!r},".encode())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((str(func), args, list((kwargs or {}).items())))
        result = func(*args, **(kwargs or {}))
        self.number(filter(torch.is_tensor, pytree.tree_leaves(result)))
        return result

    def number(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._count += 1
            self._origins[tensor] = self._count


def _content(tensor: torch.Tensor) -> str:
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    data = dense.resolve_conj().contiguous().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(data.numpy().data).hexdigest()}"


def _magnitude(tensor: torch.Tensor) -> str:
    """The mean and the peak of a float tensor, to a sixteenth of an octave. Any other is described exactly."""
    if not tensor.is_floating_point() or not tensor.numel():
        return _content(tensor)
    sizes = tensor.detach().to_dense().abs().float()
    sixteenths = [(16 * size.log2()).round().item() + 0.0 for size in (sizes.mean(), sizes.max())]  # No -0.0.
    return f"{tensor.dtype}{tuple(tensor.shape)}{sixteenths}"
