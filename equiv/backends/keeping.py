"""Finding, in what an exporter makes, the operators that `keep_float32` names.

Each exporter names modules in its own way, and none names a method. But all record the Python stack of each operator.
So while the model is exported, the operators to keep are called through one function, which then shows in that stack.
A converter that drops the stack has a `Keeping` of its own.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from inspect import isfunction
from typing import Any, ClassVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from equiv.backends.quantizer import FORWARD, covers, dotted, require_matches
from equiv.backends.scopes import Scopes
from equiv.records.errors import CaseError
from equiv.reference.torch_internals import pytree

MARK = re.compile(r"keeping\.py\W+(line )?\d+\W+(in )?forward")
Function = Callable[..., Any]


def is_marked(stack_trace: str | None) -> bool:
    return bool(stack_trace and MARK.search(stack_trace))


def forward(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The mark. Some exporters record only the frames of this name."""
    return function(*args, **kwargs)


def marking(module: nn.Module, patterns: Sequence[str]) -> AbstractContextManager[None]:
    """Export a program's module inside this."""
    return Keeping(module, patterns).installed() if patterns else nullcontext()


class Kept:
    """Tells, as an operator is called, whether it is to stay in float32."""

    def __init__(self, model: nn.Module, patterns: Sequence[str]) -> None:
        modules = list(model.named_modules(remove_duplicate=False))
        require_matches(patterns, [name for named in modules for name in names_in(*named)], "module or method")
        self._patterns = patterns
        self._scopes = Scopes(model)
        self._modules = {path: module for path, module in modules if any(covers(each, path) for each in patterns)}
        if scripted := [path for path, module in self._modules.items() if isinstance(module, torch.jit.ScriptModule)]:
            raise CaseError(f"keep_float32: '{scripted[0]}' is TorchScript, which hides its operators; use its Python")
        self._weights: set[int] = set()
        self.find_weights()

    def weights(self) -> list[nn.Parameter]:
        return [weight for module in self._modules.values() for weight in module.parameters(False)]

    def find_weights(self) -> None:
        """Again whenever an exporter has put tensors of its own in their place."""
        self._weights = set(map(id, self.weights()))

    def holds(self, operands: Any) -> bool:
        """A module that is never called, such as an attention's `out_proj`, is known by its weights."""
        if any(id(operand) in self._weights for operand in pytree.tree_leaves(operands)):
            return True
        scope = self._scopes.current()
        return scope is not None and scope.is_among(self._patterns)


class Keeping(TorchFunctionMode):
    """Hands each operator that a program's module calls to `kept` or to `other`."""

    movers: ClassVar[set[str]] = {
        *("__getitem__", "chunk", "clone", "contiguous", "expand", "flatten", "float", "narrow", "permute", "reshape"),
        *("select", "split", "squeeze", "to", "transpose", "type_as", "unsqueeze", "view"),
    }
    """They change no value, so what they get in float32 stays so on its way to a module that is kept."""

    def __init__(self, module: nn.Module, patterns: Sequence[str]) -> None:
        self.module = module
        self.in_float32: dict[int, Any] = {}
        """By identity: the inputs, and the results of `kept`."""
        self._kept = Kept(module.get_submodule("model"), patterns)
        self._entered = ExitStack()

    def kept(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return forward(function, args, kwargs)

    def other(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self.module.register_forward_pre_hook(lambda _, inputs: self.start(inputs)),
            self.module.register_forward_hook(lambda *_: self._stop(), always_call=True),
        ):
            yield

    def start(self, in_float32: Sequence[Any]) -> None:
        self._kept.find_weights()
        self.in_float32 = {id(tensor): tensor for tensor in in_float32}
        self._entered.enter_context(self)

    def _stop(self) -> None:
        self._entered.close()
        self.in_float32 = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        only_moves = getattr(func, "__name__", "") in self.movers and bool(args) and id(args[0]) in self.in_float32
        if not (only_moves or self._kept.holds((args, kwargs))):
            return self.other(func, args, kwargs)
        result = self.kept(func, args, kwargs)
        self.in_float32 |= {id(leaf): leaf for leaf in pytree.tree_leaves(result)}
        return result


def names_in(path: str, module: nn.Module) -> list[str]:
    """The module's own, and those of its methods."""
    if isinstance(module, torch.jit.ScriptModule):
        return [path]
    classes = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
    methods = {name for kind in classes for name, value in vars(kind).items() if isfunction(value)}
    return list(filter(None, [path, *(dotted(path, name) for name in sorted({FORWARD, *methods} - {"__init__"}))]))
