"""Where a loaded net computes, and in what. ncnn decides both for each layer, and drops options without a word."""

from collections.abc import Sequence
from typing import Any

import ncnn

from equiv.sessions.contract import Asked, Execution, is_arm
from equiv.sessions.ncnn.graph import NO_BF16, NO_FP16_ARITHMETIC, NO_FP16_STORAGE, Layer

TYPES = "int8", "bfloat16", "float16", "float32"


def execution_of(net: Any, layers: Sequence[Layer]) -> Execution:
    """After loading, `net.opt` holds only the options that the device supports."""
    pairs = list(zip(layers, net.layers(), strict=False))
    # A GPU that only reshapes has run nothing of the model.
    computing = [(layer, loaded) for layer, loaded in pairs if layer.computes] or pairs
    on_gpu = [bool(net.opt.use_vulkan_compute and loaded.support_vulkan) for _, loaded in computing]
    types: set[str] = set()
    for (layer, loaded), is_on_gpu in zip(computing, on_gpu, strict=True):
        types |= _types(layer, loaded, net.opt, is_on_gpu)
    providers = [name for name, ran in (("Vulkan", any(on_gpu)), ("CPU", not all(on_gpu))) if ran]
    unmet: dict[Asked, str] = {}
    if net.opt.use_vulkan_compute and not any(on_gpu):
        kinds = ", ".join(sorted({layer.kind for layer, _ in computing}))
        unmet["device"] = (
            f"'use_vulkan_compute' is set, but ncnn runs every layer of this model on the CPU ({kinds}). "
            "Remove that option, or use layers that ncnn has for Vulkan."
        )
    arithmetic_is_arm = is_arm() and not all(on_gpu)
    computed_in = " and ".join(name for name in TYPES if name in types)
    return Execution(computed_in, " and ".join(providers), "arm" if arithmetic_is_arm else "ieee", unmet)


def _types(layer: Layer, loaded: Any, options: Any, is_on_gpu: bool) -> set[str]:
    mask = layer.mask
    if is_on_gpu:
        has_bf16 = options.use_bf16_storage or options.use_bf16_packed
        has_fp16 = options.use_fp16_storage or options.use_fp16_packed
    else:
        has_bf16 = options.use_bf16_storage and loaded.support_bf16_storage
        # Other CPUs only round some weights.
        has_fp16 = options.use_fp16_storage and loaded.support_fp16_storage and ncnn.cpu_support_arm_asimdhp()
    has_bf16, has_fp16 = has_bf16 and not mask & NO_BF16, has_fp16 and not mask & NO_FP16_STORAGE
    integers = {"int8"} if layer.is_quantized and options.use_int8_inference else set()
    # Given both, a GPU takes bfloat16 and a CPU float16.
    if has_bf16 and (is_on_gpu or not has_fp16):
        return {"bfloat16", *integers}
    if has_fp16 and options.use_fp16_arithmetic and not mask & NO_FP16_ARITHMETIC:
        return {"float16", *integers}
    return {"float16", "float32", *integers} if has_fp16 else {"float32", *integers}
