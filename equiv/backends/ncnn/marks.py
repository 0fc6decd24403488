"""Keeping some of ncnn's layers in float32.

pnnx renames every layer and blob, so the layers that `keep_float32` means are known by what they give in float32.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equiv.backends.keeping import Function, Keeping
from equiv.backends.ncnn.weights import bytes_of_each
from equiv.backends.program import Program
from equiv.backends.quantizer import KEEP
from equiv.records.errors import CaseError, EquivError
from equiv.records.tensors import Array
from equiv.reference.torch_internals import pytree
from equiv.sessions.ncnn.graph import (
    FEATURE_MASK,
    NO_BF16,
    NO_FP16_ARITHMETIC,
    NO_FP16_STORAGE,
    NO_VULKAN,
    Layer,
    integer_blobs,
    read_layers,
    write_layers,
)
from equiv.sessions.ncnn.session import NcnnSession

IN_FLOAT32 = NO_FP16_ARITHMETIC | NO_FP16_STORAGE | NO_BF16 | NO_VULKAN
"""A GPU is sent every blob in 16 bits, whatever the mask of the layer that reads it."""
QUANTILES = 32
ALIKE = 1e-3
"""As a share of a tensor's spread."""


def layers_to_keep(program: Program, patterns: Sequence[str], session: NcnnSession) -> set[str]:
    """`session` runs the program in float32."""
    if program.write_onnx:
        raise CaseError(f"{KEEP}: an ONNX file has no modules, and pnnx drops the names of its nodes; remove this key")
    example = {name: program.examples[0][name].astype(port.dtype) for name, port in session.inputs.items()}
    search = _Search(program.module, patterns, _Blobs(dict(session.blobs(example))))
    with torch.no_grad(), search.installed():
        program.module(*program.tensors())
    kept, read_by_kept = set(), set[str]()
    for layer in reversed(session.layers):
        # What PyTorch never shows is a constant, or a step on the way to what reads it.
        if any(top in search.wide or (top in read_by_kept and top not in search.seen) for top in layer.tops):
            kept.add(layer.name)
            read_by_kept.update(layer.bottoms)
    if not any(layer.computes and layer.name in kept for layer in session.layers):
        raise EquivError(f"{KEEP}: none of ncnn's layers gives what those modules give; check it in float32 first")
    return kept


def keep(param: Path, in_float32: Path, kept: Collection[str]) -> None:
    """Give these layers the weights that they have in the other conversion, and turn 16 bits off for them."""
    layers = read_layers(param)
    narrow, wide = (bytes_of_each(path.with_suffix(".bin"), layers) for path in (param, in_float32))
    weights = (whole if layer.name in kept else half for layer, half, whole in zip(layers, narrow, wide, strict=True))
    param.with_suffix(".bin").write_bytes(b"".join(weights))
    write_layers(param, list(_masked(layers, kept)))


def _masked(layers: list[Layer], kept: Collection[str]) -> Iterator[Layer]:
    """ncnn widens nothing for a masked layer, which then reads 16 bits as 32 and corrupts memory.

    It does widen for a layer that has no 16-bit form, so one that changes no value goes in between.
    """
    narrow = {top for layer in layers if layer.name not in kept and layer.kind != "Input" for top in layer.tops}
    narrow -= integer_blobs(layers)
    for layer in layers:
        if layer.name not in kept:
            yield layer
            continue
        widened = {bottom: f"{bottom}_float32" for bottom in layer.bottoms if bottom in narrow}
        yield from (Layer("Power", f"widen_{bottom}", [bottom], [top], {}) for bottom, top in widened.items())
        bottoms = [widened.get(bottom, bottom) for bottom in layer.bottoms]
        yield replace(layer, bottoms=bottoms, parameters=layer.parameters | {FEATURE_MASK: str(IN_FLOAT32)})


class _Blobs:
    """Finds the blobs that hold a tensor's numbers, in any order."""

    def __init__(self, blobs: dict[str, Array]) -> None:
        self._by_size: dict[int, dict[str, Array]] = defaultdict(dict)
        for name, values in blobs.items():
            self._by_size[values.size][name] = _quantiles(values)

    def holding(self, tensor: torch.Tensor) -> set[str]:
        if not (tensor.is_floating_point() and (blobs := self._by_size.get(tensor.numel()))):
            return set()
        wanted = _quantiles(tensor.detach().float().numpy())
        spread = wanted[-1] - wanted[0] if tensor.numel() > 1 else abs(wanted[0])
        distances = np.abs(np.array(list(blobs.values())) - wanted).max(axis=1)
        return {name for name, distance in zip(blobs, distances, strict=True) if distance < ALIKE * spread}


def _quantiles(values: Array) -> Array:
    return np.sort(np.nan_to_num(values, posinf=0, neginf=0), axis=None)[
        np.linspace(0, values.size - 1, QUANTILES, dtype=int)
    ]


class _Search(Keeping):
    def __init__(self, module: torch.nn.Module, patterns: Sequence[str], blobs: _Blobs) -> None:
        super().__init__(module, patterns)
        self.seen: set[str] = set()
        """The blobs that PyTorch shows."""
        self.wide: set[str] = set()
        """Those of them that are to be made in float32."""
        self._blobs = blobs
        self._fused: dict[int, torch.Tensor] = {}
        """Results to keep that no blob holds. The layer that makes them also does what comes next."""

    def start(self, in_float32: Sequence[Any]) -> None:
        self._note(in_float32, is_kept=True)
        super().start(in_float32)

    def kept(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._note(function(*args, **kwargs), is_kept=True)

    def other(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_kept = any(id(operand) in self._fused for operand in pytree.tree_leaves((args, kwargs)))
        return self._note(function(*args, **kwargs), is_kept)

    def _note(self, result: Any, is_kept: bool) -> Any:
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(result)):
            self.seen |= (blobs := self._blobs.holding(tensor))
            self._fused.pop(id(tensor), None)
            if is_kept:
                self.wide |= blobs
                self._fused |= {} if blobs or not tensor.is_floating_point() else {id(tensor): tensor}
        return result
