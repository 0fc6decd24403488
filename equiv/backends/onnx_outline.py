"""Facts about an ONNX file, read from its bytes, so that a ready-made one needs no package but ONNX Runtime.

The numbers are those of the fields in onnx.proto, which never change.
"""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from equiv.records.errors import EquivError
from equiv.sessions.onnx_operators import is_quantized_operator

MODEL_GRAPH, MODEL_FUNCTION, FUNCTION_NODE = 7, 25, 7
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_OUTPUT = 1, 5, 12
NODE_OUTPUT, NODE_TYPE, NODE_ATTRIBUTE = 2, 4, 5
ATTRIBUTE_INTEGER, ATTRIBUTE_TENSORS, ATTRIBUTE_GRAPHS = 3, (5, 10), (6, 11)
TENSOR_EXTERNAL_DATA = 13
NAME, VALUE = 1, 2
FLOAT32 = 1

VARINT, WITH_LENGTH = 0, 2
FIXED_BYTES = {1: 8, 5: 4}


@dataclass(frozen=True)
class _Message:
    """A protobuf message."""

    data: memoryview

    def messages(self, *fields: int) -> list["_Message"]:
        return [_Message(value) for value in self._values(fields) if isinstance(value, memoryview)]

    def text(self, field: int) -> str:
        return next((bytes(part.data).decode(errors="replace") for part in self.messages(field)), "")

    def number(self, field: int) -> int | None:
        return next((value for value in self._values((field,)) if isinstance(value, int)), None)

    def _values(self, fields: tuple[int, ...]) -> Iterator[int | memoryview]:
        position = 0
        while position < len(self.data):
            key, position = self._varint(position)
            field, encoding = divmod(key, 8)
            if encoding in FIXED_BYTES:
                position += FIXED_BYTES[encoding]
                continue
            number, position = self._varint(position)
            start = position
            if encoding == WITH_LENGTH:
                position += number
            if field in fields:
                yield number if encoding == VARINT else self.data[start:position]

    def _varint(self, start: int) -> tuple[int, int]:
        """The number that starts here, and where it ends."""
        number = 0
        for index, byte in enumerate(self.data[start : start + 10]):
            number |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return number, start + index + 1
        raise EquivError("the file is no ONNX model, or it is cut short")


def is_quantized(path: Path) -> bool:
    return any(is_quantized_operator(node.text(NODE_TYPE)) for node in _all_nodes(_read(path)))


def has_float32_parts(path: Path) -> bool:
    """Whether anything but an output is cast to float32."""
    model = _read(path)
    outputs = {output.text(NAME) for graph in model.messages(MODEL_GRAPH) for output in graph.messages(GRAPH_OUTPUT)}
    return any(_widens(node) and node.text(NODE_OUTPUT) not in outputs for node in _all_nodes(model))


def external_data(path: Path) -> list[Path]:
    """The files beside a model that hold its weights."""
    model = _read(path)
    attributes = [attribute for node in _all_nodes(model) for attribute in node.messages(NODE_ATTRIBUTE)]
    graphs = model.messages(MODEL_GRAPH)
    graphs += [graph for attribute in attributes for graph in attribute.messages(*ATTRIBUTE_GRAPHS)]
    tensors = [tensor for graph in graphs for tensor in graph.messages(GRAPH_INITIALIZER)]
    tensors += [tensor for attribute in attributes for tensor in attribute.messages(*ATTRIBUTE_TENSORS)]
    entries = [entry for tensor in tensors for entry in tensor.messages(TENSOR_EXTERNAL_DATA)]
    return sorted({path.parent / entry.text(VALUE) for entry in entries if entry.text(NAME) == "location"})


def _read(path: Path) -> _Message:
    """The file is mapped, since nearly all of it is weights that are never looked at."""
    with path.open("rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        return _Message(memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def _all_nodes(model: _Message) -> Iterator[_Message]:
    """Those in branches, loops and functions too."""
    waiting = [node for graph in model.messages(MODEL_GRAPH) for node in graph.messages(GRAPH_NODE)]
    waiting += [node for function in model.messages(MODEL_FUNCTION) for node in function.messages(FUNCTION_NODE)]
    while waiting:
        node = waiting.pop()
        yield node
        for attribute in node.messages(NODE_ATTRIBUTE):
            for graph in attribute.messages(*ATTRIBUTE_GRAPHS):
                waiting += graph.messages(GRAPH_NODE)


def _widens(node: _Message) -> bool:
    targets = [attribute for attribute in node.messages(NODE_ATTRIBUTE) if attribute.text(NAME) == "to"]
    return node.text(NODE_TYPE) == "Cast" and any(to.number(ATTRIBUTE_INTEGER) == FLOAT32 for to in targets)
