"""From an exported program to the bytes of a .pte file. Bug scripts hold this code, so it needs nothing of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def lower(exported: torch.export.ExportedProgram, method: str, partitioner: str | Sequence[Any]) -> bytes:
    """`partitioner` is "xnnpack", "none", or the partitioners themselves."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    if isinstance(partitioner, str):
        partitioner = [XnnpackPartitioner()] if partitioner == "xnnpack" else []
    edge = to_edge_transform_and_lower({method: exported}, partitioner=list(partitioner))
    return bytes(edge.to_executorch().buffer)


def in_int8(
    exported: torch.export.ExportedProgram, example: Sequence[torch.Tensor], is_kept: Callable[[torch.fx.Node], bool]
) -> torch.nn.Module:
    """XNNPACK's dynamic quantisation: a scale for each channel of a weight, and activations scaled as they come."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(exported.module(), quantizer.set_filter_function(lambda node: not is_kept(node)))
    observed(*example)  # The observers of the weights have to see them once.
    return convert_pt2e(observed)  # type: ignore[no-any-return]
