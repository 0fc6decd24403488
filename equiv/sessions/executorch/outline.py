"""What a .pte file says about a method and the runtime does not: which inputs may vary, and what computes in what.

The numbers are the positions of fields in ExecuTorch's program.fbs and in its XNNPACK schema, which are only added to.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from equiv.records.errors import CaseError, EquivError, suggest
from equiv.sessions.executorch.flatbuffer import Table

PROGRAM_METHODS, PROGRAM_INLINE_DATA, PROGRAM_SEGMENTS = 1, 3, 4
METHOD_NAME, METHOD_VALUES, METHOD_INPUTS, METHOD_OUTPUTS, METHOD_OPERATORS, METHOD_DELEGATES = 0, 2, 3, 4, 6, 7
UNION_KIND, UNION_VALUE = 0, 1
TENSOR_TYPE, TENSOR_SIZES, TENSOR_ORDER, TENSOR_CONSTANT, TENSOR_DYNAMISM = 0, 2, 3, 5, 8
DELEGATE_NAME, DELEGATE_DATA, DATA_IS_SEGMENT, DATA_INDEX = 0, 1, 0, 1
XNN_VALUES, XNN_TYPE, XNN_CONSTANT = 2, 0, 3

TENSOR, XNN_QUANTIZED_TENSOR = 5, 2
SCALARS = {2: "int64", 3: "bool", 4: "float64"}
TYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64"}
TYPES |= {9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16", 27: "uint16", 28: "uint32", 29: "uint64"}
XNN_TYPES = {1: "float32", 2: "float16", 14: "bfloat16"}
XNNPACK = "XnnpackBackend"


@dataclass(frozen=True)
class Input:
    dtype: str | None
    sizes: tuple[int, ...] = ()
    """The greatest, if it is dynamic."""
    order: tuple[int, ...] = ()
    """Its axes as they lie in memory."""
    is_dynamic: bool = False
    is_tensor: bool = True


@dataclass(frozen=True)
class Outline:
    inputs: tuple[Input, ...]
    output_count: int
    delegates: tuple[str, ...]
    operators: tuple[str, ...]
    """Those that no delegate took."""
    types: frozenset[str]
    """Of all tensors but the weights, and `int8` if anything is quantised."""

    @classmethod
    def read(cls, content: bytes, method_name: str) -> "Outline":
        if content[4:6] != b"ET":
            raise EquivError("this is no ExecuTorch program; name the .pte file that `to_executorch()` gave")
        try:
            return cls._read(Table.root(memoryview(content)), method_name)
        except (struct.error, IndexError):
            raise EquivError("this ExecuTorch program is cut short or damaged; write it again") from None

    @classmethod
    def _read(cls, program: Table, method_name: str) -> "Outline":
        methods = {method.text(METHOD_NAME): method for method in program.tables(PROGRAM_METHODS)}
        if method_name not in methods:
            raise CaseError(f"method: the file has no '{method_name}'. {suggest(method_name, methods)}")
        method = methods[method_name]
        values = method.tables(METHOD_VALUES)
        delegates = method.tables(METHOD_DELEGATES)
        operators = tuple(operator.text(0) for operator in method.tables(METHOD_OPERATORS))

        tensors = [value.table(UNION_VALUE) for value in values if value.number(UNION_KIND, "B") == TENSOR]
        types = {_type(tensor) or "" for tensor in tensors if not tensor.number(TENSOR_CONSTANT, "I")}
        types -= {"int8"}  # As a plain type, it is no sign of quantisation.
        types |= {"int8" for operator in operators if "quantize" in operator}
        for delegate in delegates:
            if delegate.text(DELEGATE_NAME) == XNNPACK:
                types.update(_xnnpack_types(_data_of(delegate, program)))
        return cls(
            inputs=tuple(_input(values[index]) for index in method.numbers(METHOD_INPUTS, "i")),
            output_count=len(method.numbers(METHOD_OUTPUTS, "i")),
            delegates=tuple(sorted({delegate.text(DELEGATE_NAME) for delegate in delegates})),
            operators=operators,
            types=frozenset(types),
        )


def _type(tensor: Table) -> str | None:
    return TYPES.get(tensor.number(TENSOR_TYPE, "b"))


def _input(value: Table) -> Input:
    if (kind := value.number(UNION_KIND, "B")) != TENSOR:
        return Input(SCALARS.get(kind), is_tensor=False)
    tensor = value.table(UNION_VALUE)
    sizes, order = tensor.numbers(TENSOR_SIZES, "i"), tensor.numbers(TENSOR_ORDER, "B")
    return Input(_type(tensor), tuple(sizes), tuple(order), bool(tensor.number(TENSOR_DYNAMISM, "b")))


def _data_of(delegate: Table, program: Table) -> memoryview:
    reference = delegate.table(DELEGATE_DATA)
    index = reference.number(DATA_INDEX, "I")
    if not reference.number(DATA_IS_SEGMENT, "b"):
        return program.tables(PROGRAM_INLINE_DATA)[index].blob(0)
    (first_segment,) = struct.unpack_from("<Q", program.data, 24)  # In the file's extended header.
    return program.data[first_segment + program.tables(PROGRAM_SEGMENTS)[index].number(0, "Q") :]


def _xnnpack_types(data: memoryview) -> Iterator[str]:
    start = struct.unpack_from("<I", data, 10)[0] if bytes(data[4:6]) == b"XH" else 0  # A header may come first.
    for value in Table.root(data[start:]).tables(XNN_VALUES):
        tensor = value.table(UNION_VALUE)
        if value.number(UNION_KIND, "B") == XNN_QUANTIZED_TENSOR:
            yield "int8"
        elif not tensor.number(XNN_CONSTANT, "I"):
            yield XNN_TYPES.get(tensor.number(XNN_TYPE, "h"), "")
