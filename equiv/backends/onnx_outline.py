"""Facts about an ONNX file, read without the package `onnx`, so that a ready-made one needs only its runtime."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from equiv.records.errors import EquivError
from equiv.sessions.onnx_operators import is_quantized_operator

# The fields of onnx.proto that are read here, with their numbers and types. Each is read as a list.
SCHEMA = {
    "Model": {"graph": (7, "Graph"), "functions": (25, "Function")},
    "Function": {"node": (7, "Node")},
    "Graph": {"node": (1, "Node"), "initializer": (5, "Tensor"), "output": (12, "Value")},
    "Value": {"name": (1, "string")},
    "Node": {"output": (2, "string"), "op_type": (4, "string"), "attribute": (5, "Attribute")},
    "Attribute": {
        "name": (1, "string"),
        "i": (3, "int64"),
        "t": (5, "Tensor"),
        "g": (6, "Graph"),
        "tensors": (10, "Tensor"),
        "graphs": (11, "Graph"),
    },
    "Tensor": {"external_data": (13, "Entry")},
    "Entry": {"key": (1, "string"), "value": (2, "string")},
}
FLOAT32 = 1


def is_quantized(path: Path) -> bool:
    return any(is_quantized_operator(kind) for node in _all_nodes(_read(path)) for kind in node.op_type)


def has_float32_parts(path: Path) -> bool:
    """Whether anything but an output is cast to float32."""
    model = _read(path)
    outputs = {name for graph in model.graph for output in graph.output for name in output.name}
    return any(_widens(node) and not outputs.issuperset(node.output) for node in _all_nodes(model))


def external_data(path: Path) -> list[Path]:
    """The files beside a model that hold its weights."""
    model = _read(path)
    attributes = [attribute for node in _all_nodes(model) for attribute in node.attribute]
    graphs = [*model.graph, *(graph for attribute in attributes for graph in (*attribute.g, *attribute.graphs))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [tensor for attribute in attributes for tensor in (*attribute.t, *attribute.tensors)]
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == ["location"]]
    return sorted({path.parent / location for entry in entries for location in entry.value})


def _all_nodes(model: Any) -> Iterator[Any]:
    """Those in branches, loops and functions too."""
    waiting = [*model.graph, *model.functions]
    while waiting:
        for node in waiting.pop().node:
            yield node
            waiting += [graph for attribute in node.attribute for graph in (*attribute.g, *attribute.graphs)]


def _widens(node: Any) -> bool:
    return node.op_type == ["Cast"] and any(to.name == ["to"] and to.i == [FLOAT32] for to in node.attribute)


def _read(path: Path) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _model_class().FromString(path.read_bytes())
    except DecodeError:
        raise EquivError(f"{path.name} is no ONNX model, or it is cut short") from None


@cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="outline.proto")
    for message_name, fields in SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            typed = {"type_name": kind} if kind in SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=name, number=number, label="LABEL_REPEATED", **typed)
    return message_factory.GetMessages([file])["Model"]
