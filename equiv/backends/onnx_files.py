"""Rewriting ONNX files."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnx_ir

from equiv.backends.onnx_outline import is_quantized
from equiv.records.errors import CaseError, EquivError, suggest
from equiv.records.tensors import Signature

GREATEST_INLINE_BYTES = 2**30
"""Protobuf holds 2 GB at most."""


def restore_inputs(path: Path, signature: Signature) -> None:
    """Put back the inputs that the exporter dropped as unread, so that the file still pairs with its case."""
    model = onnx.load(path, load_external_data=False)
    kept = {value.name for value in model.graph.input}
    dropped = {index: port for index, port in enumerate(signature.inputs) if port.name not in kept}
    if dropped and len(kept) + len(dropped) == len(signature.inputs):
        for index, port in dropped.items():
            shape = [None if axis in port.dynamic else size for axis, size in enumerate(port.shape)]
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            model.graph.input.insert(index, onnx.helper.make_tensor_value_info(port.name, element, shape))
        onnx.save(model, path)


def to_float16(path: Path) -> None:
    """As ONNX Runtime's own tool does it: float16 inside, with the inputs and outputs as they were."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.topological_sort()
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    onnx.save(model.model, path, save_as_external_data=True, location=f"{path.name}.data")


def to_int8(path: Path, options: Mapping[str, Any]) -> None:
    """By ONNX Runtime's dynamic quantisation, with these keyword arguments."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips over their old shapes.
    _check_node_names(model, options)
    is_large = sum(file.stat().st_size for file in path.parent.rglob("*")) > GREATEST_INLINE_BYTES
    arguments = {"use_external_data_format": is_large, **options}
    if "weight_type" in arguments:
        arguments["weight_type"] = QuantType[arguments["weight_type"]]
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    with TemporaryDirectory() as folder:
        original = Path(folder, path.name)
        onnx.save(model, original, save_as_external_data=is_large)
        quantize_dynamic(original, path, **arguments)
    if not is_quantized(path):
        raise EquivError("int8 was asked for, and the quantiser found nothing to quantise; use `precision: float32`")


def _check_node_names(model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
    """The quantiser passes over a name that no node has. It sees a Gemm as a MatMul of another name."""
    nodes = list(onnx_ir.from_proto(model).graph.all_nodes())
    names = [f"{node.name}_MatMul" if node.op_type == "Gemm" else str(node.name) for node in nodes]
    for key in ("nodes_to_quantize", "nodes_to_exclude"):
        for name in options.get(key) or ():
            if name not in names:
                raise CaseError(f"quantize.{key}: there is no node '{name}'. {suggest(name, names)}")
