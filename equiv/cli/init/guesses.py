"""Shapes that an argument might have: by its name, by the model's layers, or as an ONNX file declares."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn

from equiv.case import Tensor
from equiv.case.fields import SEEN, TIME
from equiv.cli.init.findings import Nest
from equiv.reference.onnx import open_file
from equiv.reference.parameters import sounds_like_state

_TOKEN_FLAGS = re.compile(r"(attention_)?mask|token_type_ids|segment_ids", re.I)
_MASK = re.compile(r"(attention_|attn_)?mask", re.I)
_POSITIONS = re.compile(r"position_ids|pos_ids|positions|cache_position|input_pos", re.I)
_LENGTH = re.compile(r"(^|_)(len|lens|length|lengths)$", re.I)
_OFFSET = re.compile(r"(^|_)(offset|pos|position|step|count|counter)$", re.I)
_HEADS = ("num_heads", "n_heads", "n_head", "nhead", "heads")

SIDES = (64, 224)
"""To try for the height and width of a picture, where the file leaves them open."""


def token_flags(name: str) -> list[Tensor]:
    """What a tokenizer gives beside the tokens, if this is one of its names."""
    return [_tensor(1, TIME, dtype="int64", range=(0, 2))] if _TOKEN_FLAGS.fullmatch(name) else []


def is_random_mask(name: str, nest: Nest) -> bool:
    return bool(_MASK.fullmatch(name)) and isinstance(nest, Tensor) and nest.range is not None


def by_convention(name: str, has_state: bool) -> list[Tensor]:
    """What transformers' models mean by this name. Random values would run too, and check something else."""
    if _POSITIONS.fullmatch(name):
        shapes = [(TIME,), (1, TIME)] if name.lower() in ("cache_position", "input_pos") else [(1, TIME), (TIME,)]
        return [_tensor(*shape, dtype="int64", **{"from": "positions"}) for shape in shapes]
    return [_tensor(1, SEEN, dtype="int64", constant=1)] if has_state and _MASK.fullmatch(name) else []


def for_optional_state(name: str, model: nn.Module) -> list[Nest]:
    """The length of a cache is carried like the cache."""
    is_count = _LENGTH.search(name) or _OFFSET.search(name)
    return [_tensor(1, dtype="int64"), _tensor(dtype="int64")] if is_count else for_argument(name, model, False)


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


def declared_shapes(path: Path, parameters: Sequence[str]) -> dict[str, list[Tensor]]:
    """For each parameter that the file feeds, the tensors that it might take."""
    file = open_file(path)
    tables = _table_lengths(file.read().graph)
    paired = paired_with(list(file.inputs), parameters)
    return {name: _tensors(name, *file.inputs[theirs], tables.get(theirs)) for name, theirs in paired.items()}


def paired_with(inputs: Sequence[str], parameters: Sequence[str]) -> dict[str, str]:
    """From parameters to a file's inputs. They go by name, else in order."""
    others = [name for name in inputs if name not in parameters]
    free = [name for name in parameters if name not in inputs]
    if len(others) > len(free):  # The file spells out state that the step takes in one argument.
        free = list(takewhile(lambda name: not sounds_like_state(name), free))
    return {name: name for name in inputs if name in parameters} | dict(zip(free, others, strict=False))


def _table_lengths(graph: Any) -> dict[str, int]:
    """For each tensor that indexes an embedding, the number of its rows."""
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if len(tensor.dims) == 2}
    return {
        node.input[1]: rows[node.input[0]] for node in graph.node if node.op_type == "Gather" and node.input[0] in rows
    }


def _tensors(name: str, dtype: str, shape: Sequence[int | str | None], rows: int | None) -> list[Tensor]:
    """An open axis is taken for the batch if it comes first, and else for time."""
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int) or size < 0]
    long = [axis for axis in open_axes if axis and "batch" not in str(shape[axis]).lower()]
    fillings: Sequence[Mapping[int, int | str]]
    if sounds_like_state(name):
        fillings = [{}, dict.fromkeys(long, 0)]
    elif len(long) > 1:
        fillings = [dict.fromkeys(long, side) for side in SIDES]
    else:
        fillings = [*({axis: TIME} for axis in long), {}]
    sizes = [
        [filled.get(axis, 1) if axis in open_axes else size for axis, size in enumerate(shape)] for filled in fillings
    ]
    kind: dict[str, Any] = {} if dtype == "float32" else {"dtype": dtype}
    kind |= {"range": (0, rows)} if rows else {}
    return list(dict.fromkeys(Tensor.model_validate({"shape": each, **kind}) for each in sizes))
