"""Digests of what a model is and does."""

import hashlib
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from equiv.isolation.cache import file_digest
from equiv.isolation.imports import users_files


def _content(tensor: torch.Tensor) -> str:
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    data = dense.resolve_conj().contiguous().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return f"{tensor.dtype}{tuple(tensor.shape)}{hashlib.sha256(data.numpy().data).hexdigest()}"


def _describe(value: Any) -> str:
    return "|".join(_content(leaf) if torch.is_tensor(leaf) else repr(leaf) for leaf in pytree.tree_leaves(value))


def weights_digest(model: nn.Module) -> str:
    return hashlib.sha256(_describe(list(model.state_dict().values())).encode()).hexdigest()


class _Operators(TorchDispatchMode):
    """Digests each operator with its arguments: the content of a tensor from outside, the origin of any other."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = hashlib.sha256()
        self._origins = torch.utils.weak.WeakIdKeyDictionary()
        self._count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, which takes seconds.

    def note(self, value: Any) -> None:
        for leaf in pytree.tree_leaves(value):
            if torch.is_tensor(leaf) and leaf not in self._origins:
                self._origins[leaf] = _content(leaf)
            self.digest.update(f"{self._origins[leaf] if torch.is_tensor(leaf) else leaf!r},".encode())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((str(func), args, list((kwargs or {}).items())))
        result = func(*args, **(kwargs or {}))
        for leaf in filter(torch.is_tensor, pytree.tree_leaves(result)):
            self._count += 1
            self._origins[leaf] = self._count
        return result


def behaviour_digest(module: nn.Module, calls: Iterable[Sequence[torch.Tensor]]) -> str:
    """Covers the operators that these calls execute, the weights they read, and the source files they run."""
    files = set()

    def on_call(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            files.add((frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]))

    operators = _Operators()
    # A TorchScript module is converted whole, with the branches that these calls do not take.
    scripts = [part._c.dump_to_str(True, False, False) for part in module.modules() if isinstance(part, ScriptModule)]
    operators.note(re.sub(r"___torch_mangle_\d+\.", "", "".join(scripts)))
    operators.note([*module.parameters(), *module.buffers()])  # Some may be read only while it is being exported.
    for arguments in calls:
        previous = sys.getprofile()
        sys.setprofile(on_call)
        try:
            with torch.no_grad(), operators:
                operators.note(module(*arguments))
        finally:
            sys.setprofile(previous)
    # The versions of Python and torch stand for their files, and which of those run depends on what ran before.
    ran = {file for file, package in files if package not in {"torch", *sys.stdlib_module_names}}
    sources = sorted(file_digest(Path(file)) for file in ran | users_files() if Path(file).is_file())
    operators.digest.update("".join(sources).encode())
    return operators.digest.hexdigest()
