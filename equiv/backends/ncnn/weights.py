"""The weights in an ncnn .bin file, which is only their numbers: each layer's kind says how many it takes."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from equiv.records.errors import EquivError
from equiv.records.tensors import Array
from equiv.sessions.ncnn.graph import Layer

TAGS = {0: "<f4", 0x0002C056: "<f4", 0x01306B47: "<f2"}
"""The four bytes before a tagged block say its type. Other blocks are float32."""
FROM_A_BLOB = -233

Block = tuple[int, bool]
"""How many numbers, and whether they are tagged."""


def read_weights(path: Path, layers: Sequence[Layer]) -> list[list[Array]]:
    """For each layer, in float32. All are empty if the layers that are known here do not account for the file."""
    try:
        return [weights for weights, _ in _read(path.read_bytes(), layers)]
    except EquivError:
        return [[] for _ in layers]


def bytes_of_each(path: Path, layers: Sequence[Layer]) -> list[memoryview]:
    return [stored for _, stored in _read(path.read_bytes(), layers)]


def _read(content: bytes, layers: Sequence[Layer]) -> Iterator[tuple[list[Array], memoryview]]:
    offset = 0
    for layer in layers:
        own, start = [], offset
        for count, is_tagged in _blocks(layer):
            dtype = TAGS.get(int.from_bytes(content[offset : offset + 4], "little")) if is_tagged else "<f4"
            offset += 4 * is_tagged
            if dtype is None or not 0 <= (size := count * np.dtype(dtype).itemsize) <= len(content) - offset:
                raise EquivError(f"the weights of '{layer.name}' are not floats")
            own.append(np.frombuffer(content, dtype, count, offset).astype(np.float32, copy=False))
            offset += size + -size % 4
        if layer.kind == "BatchNorm":  # In PyTorch's order, the shift comes second.
            own.insert(1, own.pop())
        yield own, memoryview(content)[start:offset]
    if offset != len(content):
        raise EquivError("a layer of an unknown kind has weights")


def _blocks(layer: Layer) -> list[Block]:
    def get(key: int, default: int = 0) -> int:
        return int(layer.parameters.get(str(key), default))

    def plain(count: int, times: int = 1) -> list[Block]:
        return [(count, False)] * times if count else []

    match layer.kind:
        case kind if kind.startswith(("Convolution", "Deconvolution", "DeformableConv")):
            is_dynamic = get(28 if kind.startswith("Deconvolution") else 19)
            return [] if is_dynamic else [(get(6), True), *plain(get(0), get(5))]
        case "InnerProduct":
            return [(get(2), True), *plain(get(0), get(1))]
        case "Embed":
            return [(get(3), True), *plain(get(0), get(2))]
        case "BatchNorm":
            return plain(get(0), 4)
        case "LayerNorm" | "InstanceNorm":
            return plain(get(0), 2 * get(2, 1))
        case "RMSNorm":
            return plain(get(0), get(2, 1))
        case "GroupNorm":
            return plain(get(1), 2 * get(3, 1))
        case "PReLU" | "Bias":
            return plain(get(0))
        case "Scale":
            return [] if get(0) == FROM_A_BLOB else plain(get(0), 1 + get(1))
        case "Normalize":
            return plain(get(3))
        case "Padding":
            return plain(get(6))
        case "MemoryData":
            return [(math.prod(get(key) or 1 for key in (0, 1, 2, 11)), not get(21, 1))]
        case "Gemm":
            m, n, k = get(7), get(8), get(9)
            addend = {0: 1, 1: m, 2: m, 3: m * n, 4: n}.get(get(10), 0)
            return [(count, True) for count in (get(4) * m * k, get(5) * n * k, get(6) * addend) if count]
        case "MultiHeadAttention":
            width = get(0)
            matrices = get(2), width * get(3, width), width * get(4, width), get(2)
            biases = width, width, width, get(2) // width
            return [
                block
                for matrix, bias in zip(matrices, biases, strict=True)
                for block in ((matrix, True), (bias, False))
            ]
        case "RNN" | "GRU" | "LSTM":
            size, directions = get(0), 2 if get(2) == 2 else 1
            hidden = get(3, size) if layer.kind == "LSTM" else size
            gates, rows = {"RNN": (1, 1), "GRU": (3, 4), "LSTM": (4, 4)}[layer.kind]
            counts = [hidden * rows, size * hidden * gates, *([size * hidden] if hidden != size else [])]
            return [(get(1), True), *((count * directions, True) for count in counts)]
    return []
