"""From a PyTorch module to the bytes of a .pte file."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from equiv.backends.contract import Program
from equiv.backends.executorch import ExecuTorchOptions
from equiv.backends.exporting import explaining_dynamic_axes
from equiv.records.errors import EquivError
from equiv.sessions.executorch.outline import Outline
from equiv.usercode import resolve


def convert(program: Program, options: ExecuTorchOptions, precision: str) -> bytes:
    return explaining_dynamic_axes(partial(_convert, options=options, precision=precision), program, "ExecuTorch")


def _convert(program: Program, options: ExecuTorchOptions, precision: str) -> bytes:
    if precision == "int8":
        exported = replace(program, module=_quantized(program)).export()
    else:
        exported = program.export(getattr(torch, precision))
    edge = to_edge_transform_and_lower({options.method: exported}, partitioner=_partitioners(options))
    content = bytes(edge.to_executorch().buffer)

    outline = Outline.read(content, options.method)
    for port, made in zip(program.signature.inputs, outline.inputs, strict=True):
        if any(made.sizes[axis] < greatest or not made.is_dynamic for axis, (_, greatest) in port.dynamic.items()):
            limit = "at most" if made.is_dynamic else "only"
            raise EquivError(f"the converted program takes '{port.name}' {limit} in the shape {list(made.sizes)}")
    if options.partitioner not in ("xnnpack", "none") and not outline.delegates:
        raise EquivError(
            "the partitioner took no part of the model; for portable kernels alone, use `partitioner: none`"
        )
    if precision == "int8" and "int8" not in outline.types:
        raise EquivError("int8 was asked for, and the quantiser found nothing to quantise; use `precision: float32`")
    return content


def _partitioners(options: ExecuTorchOptions) -> list[Any]:
    if isinstance(options.partitioner, str):
        return [XnnpackPartitioner()] if options.partitioner == "xnnpack" else []
    made = resolve(options.partitioner)()
    return list(made) if isinstance(made, list | tuple) else [made]


def _quantized(program: Program) -> torch.nn.Module:
    """XNNPACK's dynamic quantisation: a scale for each channel of a weight, and activations scaled as they come."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    observed = prepare_pt2e(program.export().module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    observed(*program.tensors())  # The observers of the weights have to see them once.
    return convert_pt2e(observed)  # type: ignore[no-any-return]
