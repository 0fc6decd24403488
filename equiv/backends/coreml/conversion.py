"""From a PyTorch module to an .mlpackage."""

import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch

from equiv.backends.contract import Program
from equiv.records.errors import EquivError
from equiv.records.tensors import Port
from equiv.sessions.coreml.links import METADATA_KEY, Link, Links
from equiv.sessions.coreml.toolchain import converter_messages

MAX_RANK = 5

# Without these a program is invalid, or has another precision or interface than was asked for.
REQUIRED_PASSES = {
    "common::add_conv_transpose_output_shape",
    "common::add_fp16_cast",
    "common::const_elimination",
    "common::dead_code_elimination",
    "common::dedup_op_and_var_names",
    "common::expand_dynamic_linear",
    "common::expand_high_rank_reshape_and_transpose",
    "common::guard_negative_gather_indices",
    "common::lower_complex_dialect_ops",
    "common::remove_symbolic_reshape",
    "common::sanitize_input_output_names",
    "common::update_output_dtypes",
}


class Interface(torch.nn.Module):
    """Core ML's interface has neither rank 0 nor bool, so these cross it with shape [1] and as float32."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[Port]) -> None:
        super().__init__()
        self.module = module
        self.ports = inputs
        self.training = False

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = [x.bool() if port.dtype == "bool" else x for x, port in zip(inputs, self.ports, strict=True)]
        arguments = [x if port.shape else x[0] for x, port in zip(arguments, self.ports, strict=True)]
        return tuple(y if y.dim() else y.unsqueeze(0) for y in self.module(*arguments))


def convert(program: Program, path: Path, precision: str, target: str, optimize: bool) -> None:
    signature = program.signature
    for port in (*signature.inputs, *signature.outputs):
        if len(port.shape) > MAX_RANK:
            raise EquivError(f"'{port.name}' has rank {len(port.shape)}, and Core ML allows {MAX_RANK}; merge axes.")
    traced = trace(program)
    with converter_messages():
        model = ct.convert(
            traced,
            source="pytorch",
            convert_to="mlprogram",
            inputs=[input_type(port) for port in signature.inputs],
            outputs=[ct.TensorType(dtype=interface_dtype(port)) for port in signature.outputs],
            minimum_deployment_target=ct.target[target.replace("os", "OS")],
            compute_precision=ct.precision[precision.upper()],
            pass_pipeline=pipeline(optimize),
            skip_model_load=True,
        )
    description = model.get_spec().description
    links = Links(inputs=link(signature.inputs, description.input), outputs=link(signature.outputs, description.output))
    model.user_defined_metadata[METADATA_KEY] = links.to_json()
    model.save(str(path))
    # coremltools would keep its temporary copy until the worker exits, and for ever if the worker is killed.
    shutil.rmtree(model.package_path)


def trace(program: Program) -> Any:
    module = Interface(program.module, program.signature.inputs)
    example = tuple(torch.atleast_1d(x.float() if x.dtype == torch.bool else x) for x in program.tensors())
    # The fused inference kernels of nn.MultiheadAttention and nn.Transformer* are unknown to the converter.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
            torch.jit.TracerWarning.ignore_lib_warnings()  # type: ignore[attr-defined]
            traced = torch.jit.trace(module, example, check_trace=False)
            # Scripted parts read attributes and branch on them, which the converter follows only once they are frozen.
            is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
            return torch.jit.freeze(traced, optimize_numerics=False) if is_scripted else traced
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def interface_dtype(port: Port) -> type:
    return np.int32 if np.dtype(port.dtype).kind in "iu" else np.float32


def input_type(port: Port) -> Any:
    shape: list[Any] = list(port.shape) or [1]
    for axis, (least, greatest) in port.dynamic.items():
        size = port.shape[axis]
        shape[axis] = ct.RangeDim(min(least, size), max(greatest, size), default=size)
    # Outputs are named after the model's local variables, and one that shares an input's name is an error.
    return ct.TensorType(f"equiv_{port.name}", shape, interface_dtype(port))


def pipeline(optimize: bool) -> Any:
    passes = ct.PassPipeline.DEFAULT
    if not optimize:
        passes.remove_passes(set(passes.passes) - REQUIRED_PASSES)
    return passes


def link(ports: Sequence[Port], features: Sequence[Any]) -> tuple[Link, ...]:
    """The converter rewrites names but keeps their order."""
    if len(ports) != len(features):
        raise EquivError(
            f"The converter made {len(features)} tensors ({', '.join(feature.name for feature in features)}) "
            f"of these {len(ports)}: {', '.join(port.name for port in ports)}."
        )
    return tuple(Link.of(port, feature.name) for port, feature in zip(ports, features, strict=True))
