"""Marking what `keep_float32` names. litert-torch drops stacks, but names a tensor after the modules that made it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from ai_edge_quantizer.utils import tfl_flatbuffer_utils
from torch import nn

from equiv.backends.keeping import Function, Keeping


class KeptInFloat32(nn.Module):
    def forward(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


MARK = KeptInFloat32.__name__


@contextmanager
def marked(module: nn.Module, patterns: Sequence[str]) -> Iterator[nn.Module]:
    """Gives what to convert in place of a program's module."""
    if not patterns:
        yield module
        return
    with (marking := _Marking(module, patterns)).installed():
        yield _WithMark(module, marking.mark)


def marked_results(content: bytes) -> list[str]:
    """As regular expressions. A result of the model is named after its signature, so its weights have to tell."""
    found = [MARK]
    for graph in tfl_flatbuffer_utils.read_model(bytearray(content)).subgraphs:
        names = [tensor.name.decode() for tensor in graph.tensors]
        computed = {index for operator in graph.operators for index in operator.outputs}
        for operator in graph.operators:
            if any(MARK in names[index] for index in operator.inputs if index >= 0 and index not in computed):
                found += [f"^{re.escape(names[index])};" for index in operator.outputs if index in graph.outputs]
    return found


class _Marking(Keeping):
    mark = KeptInFloat32()

    def kept(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.mark(function, args, kwargs)


class _WithMark(nn.Module):
    """The exporter records only modules that lie in the one that it is given."""

    def __init__(self, module: nn.Module, mark: nn.Module) -> None:
        super().__init__()
        self.module, self.mark = module, mark

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.module(*tensors)
