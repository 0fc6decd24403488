"""From a module to the bytes of a .tflite file. Bug scripts hold this code, so it needs nothing of ours."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from equiv.reference.torch_internals import small_sizes_stay_dynamic


class Named(torch.nn.Module):
    """The converter takes the names in the file from keyword arguments, and from the keys of the result."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self.training = False

        def forward(**tensors: torch.Tensor) -> dict[str, torch.Tensor]:
            return dict(zip(outputs, self.module(*(tensors[name] for name in inputs)), strict=True))

        # torch.export takes no dynamic axes for `**tensors`, so it is shown one parameter for each.
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in inputs]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign, unused-ignore]


def to_tflite(
    module: torch.nn.Module,
    example: Sequence[torch.Tensor],
    inputs: Mapping[str, Mapping[int, int]],
    outputs: Sequence[str],
    signature: str,
    enable_x64: bool,
    direct_lowering: bool,
) -> bytes:
    """`inputs` has the greatest size of each dynamic axis of each input."""
    import litert_torch

    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "0"
    os.environ["LITERT_TORCH_FULL_TFL_DECOMPS"] = str(int(direct_lowering))
    shapes: dict[str, Any] = {
        name: {axis: torch.export.Dim.DYNAMIC(max=bound) for axis, bound in bounds.items()}
        for name, bounds in inputs.items()
    }
    named, arguments = Named(module, list(inputs), outputs), dict(zip(inputs, example, strict=True))
    converter = litert_torch.signature(signature, named, sample_kwargs=arguments, dynamic_shapes=shapes)
    with small_sizes_stay_dynamic():
        return bytes(converter.convert(enable_x64=enable_x64).model_content())


def with_narrow_weights(content: bytes, precision: str, kept: Sequence[str]) -> bytes:
    """By the vendor's quantiser. In int8 it has a scale for each channel, and scales activations as they come.

    An operator keeps its weights in float32 if one of the regular expressions `kept` finds the name of its result.
    """
    from ai_edge_quantizer import algorithm_manager, qtyping, quantizer, recipe

    narrowing = quantizer.Quantizer(bytearray(content))
    algorithms, every_operator = algorithm_manager.AlgorithmName, qtyping.TFLOperationName.ALL_SUPPORTED
    if precision == "int8":
        narrowing.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    else:
        narrowing.add_weight_only_config(".*", every_operator, 16, algorithm_key=algorithms.FLOAT_CASTING)
    for names in kept:
        narrowing.update_quantization_recipe(names, every_operator, algorithm_key=algorithms.NO_QUANTIZE)
    return bytes(narrowing.quantize(enable_progress_bar=False, enable_progress_report=False).quantized_model)
