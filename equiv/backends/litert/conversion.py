"""From a PyTorch module to the bytes of a .tflite file."""

import inspect
import os
from functools import partial

import litert_torch
import torch
from ai_edge_quantizer import algorithm_manager, qtyping, quantizer, recipe

from equiv.backends.contract import Program
from equiv.backends.exporting import dynamic_axes, explaining_dynamic_axes, refuse_torchscript
from equiv.backends.litert import LiteRtOptions
from equiv.records.errors import EquivError
from equiv.sessions.litert import is_quantized
from equiv.torch_internals import small_sizes_stay_dynamic


class _Named(torch.nn.Module):
    """The converter takes the names in the file from keyword arguments, and from the keys of the result."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.module = program.module
        self.training = False
        inputs, outputs = program.signature.inputs, program.signature.outputs

        def forward(**tensors: torch.Tensor) -> dict[str, torch.Tensor]:
            results = self.module(*(tensors[port.name] for port in inputs))
            return {port.name: result for port, result in zip(outputs, results, strict=True)}

        # torch.export takes no dynamic axes for `**tensors`, so it is shown one parameter for each.
        parameters = [inspect.Parameter(port.name, inspect.Parameter.KEYWORD_ONLY) for port in inputs]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign, unused-ignore]


def convert(program: Program, options: LiteRtOptions, precision: str) -> bytes:
    refuse_torchscript(program)
    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "0"
    os.environ["LITERT_TORCH_FULL_TFL_DECOMPS"] = str(int(options.direct_lowering))
    hint = "" if options.direct_lowering else "With `direct_lowering: true` it takes a dynamic axis in more layers."
    content = explaining_dynamic_axes(partial(_in_float32, options=options), program, "litert-torch", hint)
    return content if precision == "float32" else _with_narrow_weights(content, precision)


def _in_float32(program: Program, options: LiteRtOptions) -> bytes:
    ports = program.signature.inputs
    example = {port.name: tensor for port, tensor in zip(ports, program.tensors(), strict=True)}
    shapes = {port.name: dynamic_axes(port) for port in ports}
    name = options.signature or "serving_default"
    converter = litert_torch.signature(name, _Named(program), sample_kwargs=example, dynamic_shapes=shapes)
    with small_sizes_stay_dynamic():
        return bytes(converter.convert(enable_x64=options.enable_x64).model_content())


def _with_narrow_weights(content: bytes, precision: str) -> bytes:
    """By the vendor's quantiser. In int8 it has a scale for each channel, and scales activations as they come."""
    narrowing = quantizer.Quantizer(bytearray(content))
    if precision == "int8":
        narrowing.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    else:
        casting = algorithm_manager.AlgorithmName.FLOAT_CASTING
        narrowing.add_weight_only_config(".*", qtyping.TFLOperationName.ALL_SUPPORTED, 16, algorithm_key=casting)
    narrow = bytes(narrowing.quantize(enable_progress_bar=False, enable_progress_report=False).quantized_model)
    if precision == "int8" and not is_quantized(narrow):
        raise EquivError("int8 was asked for, and the quantiser found nothing to quantise; use `precision: float32`")
    return narrow
