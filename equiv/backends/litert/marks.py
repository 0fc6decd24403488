"""Marking what `keep_float32` names. litert-torch drops stacks, but names a tensor after the modules that made it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from ai_edge_quantizer.utils import tfl_flatbuffer_utils
from torch import nn

from equiv.backends.keeping import Function, Keeping, Kept
from equiv.records.tensors import Array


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


def marked_results(content: bytes, module: nn.Module, patterns: Sequence[str]) -> list[str]:
    """As regular expressions. A result of the model is named after its signature, so its weights have to tell."""
    model = tfl_flatbuffer_utils.read_model(bytearray(content))
    kept = {_outline(weight.numpy(force=True)) for weight in Kept(module.get_submodule("model"), patterns).weights()}

    def is_kept_weight(tensor: Any) -> bool:
        """One that two operators share has lost its name."""
        values = tfl_flatbuffer_utils.get_tensor_data(tensor, model.buffers)
        return values is not None and (MARK in tensor.name.decode() or _outline(values) in kept)

    found = [MARK]
    for graph in model.subgraphs:
        for operator in graph.operators:
            results = [graph.tensors[index].name.decode() for index in operator.outputs if index in graph.outputs]
            if results and any(is_kept_weight(graph.tensors[index]) for index in operator.inputs if index >= 0):
                found += [f"^{re.escape(name)};" for name in results]
    return found


def _outline(values: Array) -> tuple[float, ...]:
    """The same in whatever order the converter stores them."""
    return (values.size, float(values.min()), float(values.max())) if values.size else ()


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
