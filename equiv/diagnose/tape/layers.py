"""The call that builds one of PyTorch's own layers again. A layer's `repr` will not do: it leaves arguments out."""

import inspect
from typing import Any

import torch
from torch import nn

from equiv.torch_internals import has_hooks

SETTINGS = (bool, int, float, str, tuple, list, type(None))


def constructor_of(layer: nn.Module) -> str | None:
    """Such as "nn.Conv1d(in_channels=2, out_channels=2, kernel_size=(3,))", if that gives a layer just like it."""
    kind = type(layer)
    has_parts = any(layer.children()) and kind is not nn.MultiheadAttention
    if getattr(nn, kind.__name__, None) is not kind or has_parts or has_hooks(layer) or "forward" in vars(layer):
        return None
    try:
        arguments = _arguments(layer)
        with torch.device("meta"):  # No memory, and no random numbers.
            twin = kind(**arguments).eval()
    except (TypeError, ValueError, RuntimeError, AssertionError):
        return None
    if _description(twin) != _description(layer):
        return None
    return f"nn.{kind.__name__}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def _arguments(layer: nn.Module) -> dict[str, Any]:
    """Those that differ from their defaults. A layer keeps each under the name of its parameter."""
    kind = nn.RNNBase if isinstance(layer, nn.RNNBase) else type(layer)
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if not hasattr(layer, name) or (kind is nn.RNNBase and name == "mode"):
            continue
        value = getattr(layer, name)
        if name == "bias" and not isinstance(value, bool):
            value = value is not None
        if value != parameter.default:
            arguments[name] = value
    return arguments


def _description(layer: nn.Module) -> tuple[object, ...]:
    settings = {name: value for name, value in vars(layer).items() if name[0] != "_" and isinstance(value, SETTINGS)}
    return settings, {name: (tensor.shape, tensor.dtype) for name, tensor in layer.state_dict().items()}
