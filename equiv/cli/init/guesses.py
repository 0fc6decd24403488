"""Shapes that an argument might have, going by its name and by the model's layers."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from equiv.case import Tensor
from equiv.case.fields import TIME
from equiv.cli.init.findings import Nest
from equiv.reference.parameters import sounds_like_state

_TOKEN_FLAGS = re.compile(r"(attention_)?mask|token_type_ids|segment_ids", re.I)
_LENGTH = re.compile(r"(^|_)(len|lens|length|lengths)$", re.I)
_OFFSET = re.compile(r"(^|_)(offset|pos|position|step|count|counter)$", re.I)
_HEADS = ("num_heads", "n_heads", "n_head", "nhead", "heads")


def token_flags(name: str) -> list[Tensor]:
    """What a tokenizer gives beside the tokens, if this is one of its names."""
    return [_tensor(1, TIME, dtype="int64", range=(0, 2))] if _TOKEN_FLAGS.fullmatch(name) else []


def for_argument(name: str, model: nn.Module, is_first: bool) -> list[Nest]:
    """The likeliest first: layers are mostly declared in the order they run."""
    inputs = [guess for layer in model.modules() for guess in _inputs(layer)]
    if is_first:
        return _distinct(inputs)
    state = [guess for layer in model.modules() for guess in _recurrent_state(layer)]
    state += [guess for layer in model.modules() for guess in _caches(layer)]
    if _LENGTH.search(name) or _OFFSET.search(name):
        source = {"from": "length" if _LENGTH.search(name) else "offset"}
        return [_tensor(*shape, dtype="int64", **source) for shape in ([1], [])]
    return _distinct(state if sounds_like_state(name) else [*token_flags(name), *state, *inputs])


def _inputs(layer: nn.Module) -> Iterator[Tensor]:
    match layer:
        case nn.Embedding():
            yield _tensor(1, TIME, dtype="int64", range=(0, layer.num_embeddings))
            yield _tensor(1, dtype="int64", range=(0, layer.num_embeddings))
        case nn.RNNBase():
            yield from _sequences(layer.input_size, layer.batch_first)
        case nn.MultiheadAttention():
            yield from _sequences(layer.embed_dim, layer.batch_first)
        case nn.RNNCellBase():
            yield from (_tensor(1, layer.input_size), _tensor(1, TIME, layer.input_size))
        case nn.Linear():
            yield from (*_sequences(layer.in_features, batch_first=True), _tensor(1, layer.in_features))
        case nn.LayerNorm() | nn.RMSNorm():
            yield _tensor(1, TIME, *layer.normalized_shape)
        case nn.Conv1d() | nn.ConvTranspose1d():
            yield from (_tensor(1, layer.in_channels, TIME), _tensor(1, TIME, layer.in_channels))
            if layer.in_channels == 1:
                yield _tensor(1, TIME)
        case nn.Conv2d():
            yield from (_tensor(1, layer.in_channels, side, side) for side in (32, 28, 64, 224))


def _sequences(width: int, batch_first: bool) -> list[Tensor]:
    return [_tensor(1, TIME, width), _tensor(TIME, 1, width)][:: 1 if batch_first else -1]


def _recurrent_state(layer: nn.Module) -> Iterator[Nest]:
    if isinstance(layer, nn.RNNBase):
        depth = layer.num_layers * (1 + layer.bidirectional)
        h, c = _tensor(depth, 1, layer.proj_size or layer.hidden_size), _tensor(depth, 1, layer.hidden_size)
    elif isinstance(layer, nn.RNNCellBase):
        h = c = _tensor(1, layer.hidden_size)
    else:
        return
    yield from (h, c, (h, c)) if isinstance(layer, nn.LSTM | nn.LSTMCell) else (h,)


def _caches(layer: nn.Module) -> Iterator[Tensor]:
    """A cache of unknown length gets one frame, as ncnn has no empty tensors."""
    if isinstance(layer, nn.Conv1d):
        span = (layer.kernel_size[0] - 1) * layer.dilation[0] + 1
        for frames in (max(span - layer.stride[0], 1), max(span - 1, 1)):
            yield from (_tensor(1, layer.in_channels, frames), _tensor(1, frames, layer.in_channels))
    if isinstance(layer, nn.Linear):
        for width in (layer.in_features, layer.out_features):
            yield from (_tensor(1, 1, width), _tensor(1, width))
    heads = next((value for name in _HEADS if isinstance(value := getattr(layer, name, None), int)), 0)
    if heads:
        widths = (part.in_features for part in layer.modules() if isinstance(part, nn.Linear))
        yield from (_tensor(1, heads, 1, width // heads) for width in widths)


def _tensor(*shape: int | str, **keys: Any) -> Tensor:
    return Tensor.model_validate({"shape": shape, **keys})


def _distinct(guesses: list[Nest]) -> list[Nest]:
    return list(dict.fromkeys(guesses))
