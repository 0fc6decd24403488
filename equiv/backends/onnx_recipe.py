"""From a module to an ONNX file. Bug scripts hold this code, so it needs nothing of ours."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

Axes = Mapping[str, Sequence[int]]
"""The names of a model's inputs or outputs, in order, each with its dynamic axes."""


def export_onnx(
    model: torch.nn.Module,
    example: tuple[torch.Tensor, ...],
    path: str,
    exporter: str,
    opset: int | None,
    inputs: Axes,
    outputs: Axes,
    with_stacks: bool = False,
) -> None:
    """`with_stacks` has each node say which Python code made it, as the dynamo exporter's always do."""
    common: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs), "opset_version": opset}
    if exporter == "torchscript":
        named = {name: {axis: f"{name}_{axis}" for axis in axes} for name, axes in {**inputs, **outputs}.items()}
        torch.onnx.export(model, example, path, dynamo=False, dynamic_axes=named, verbose=with_stacks, **common)
        return
    from onnx_ir.passes.common import NameFixPass

    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(example, inputs.values(), strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    dynamic = shapes.dynamic_shapes(model, example) if any(inputs.values()) else None
    exported: Any = torch.onnx.export(model, example, dynamic_shapes=dynamic, verbose=False, **common)
    NameFixPass()(exported.model)  # The exporter lets a result named `embedding` clash with its own name for a value.
    exported.save(path, external_data=True)


def in_float16(path: str, is_large: bool = False, kept: Sequence[str] = ()) -> Any:
    """As ONNX Runtime's own tool does it: float16 inside, with the inputs and outputs as they were."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # It infers shapes first, and given a loaded model it serialises all of it for that. From a file it cannot read
    # the constants in external data, so that way is only for a model that needs it.
    source = path if is_large else onnx.load(path)
    half = OnnxModel(convert_float_to_float16(source, keep_io_types=True, node_block_list=list(kept)))
    half.topological_sort()
    return half.model
