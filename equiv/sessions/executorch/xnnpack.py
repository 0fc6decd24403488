"""The types inside the part of a program that XNNPACK runs. ExecuTorch has a writer for that part, and no reader."""

from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNDatatype
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from flatbuffers import number_types
from flatbuffers.table import Table

NAME = "XnnpackBackend"
FLOATS = {
    XNNDatatype.xnn_datatype_fp32: "float32",
    XNNDatatype.xnn_datatype_fp16: "float16",
    XNNDatatype.xnn_datatype_bf16: "bfloat16",
}
# The slots of fields in its schema.fbs, which is only ever added to.
GRAPH_VALUES, VALUE_KIND, VALUE_TENSOR, TENSOR_TYPE, TENSOR_CONSTANT = 8, 4, 6, 4, 10
QUANTIZED_KIND = 2


def types(part: bytes) -> set[str]:
    """As in `Outline.types`."""
    data = part[XNNHeader.from_bytes(part[: XNNHeader.EXPECTED_LENGTH]).flatbuffer_offset :]

    def table_at(pointer: int) -> Table:
        return Table(data, Table(data, 0).Indirect(pointer))

    graph = table_at(0)
    values = graph.Offset(GRAPH_VALUES)
    found = set()
    for index in range(graph.VectorLen(values)):
        value = table_at(graph.Vector(values) + 4 * index)
        tensor = table_at(value.Pos + value.Offset(VALUE_TENSOR))
        if value.GetSlot(VALUE_KIND, 0, number_types.Uint8Flags) == QUANTIZED_KIND:
            found.add("int8")
        elif not tensor.GetSlot(TENSOR_CONSTANT, 0, number_types.Uint32Flags):
            found.add(FLOATS.get(tensor.GetSlot(TENSOR_TYPE, 0, number_types.Int16Flags), ""))
    return found - {""}
