"""What an ncnn model's files say about its blobs. ncnn itself knows neither their types nor their batch axes."""

import re
from dataclasses import dataclass
from pathlib import Path

from equiv.records.errors import EquivError

NO_BATCH = 233
MAGIC = "7767517"
# Layers that move elements without reading them, so that integers pass through whole.
MOVERS = {"Concat", "Crop", "ExpandDims", "Flatten", "Noop", "Permute", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
# A layer's parameter 31 turns options off for that layer, by these bits.
FEATURE_MASK, NO_FP16_ARITHMETIC, NO_FP16_STORAGE, NO_BF16, NO_VULKAN = "31", 1, 2, 4, 16
# Which parameter of a layer is its `int8_scale_term`.
SCALE_TERMS = {
    **dict.fromkeys(("Convolution", "ConvolutionDepthWise", "InnerProduct", "RNN", "LSTM", "GRU"), "8"),
    **dict.fromkeys(("Embed", "Gemm", "MultiHeadAttention", "SDPA"), "18"),
}


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    bottoms: list[str]
    tops: list[str]
    parameters: dict[str, str]

    @property
    def is_quantized(self) -> bool:
        has_scales = self.kind in SCALE_TERMS and self.parameters.get(SCALE_TERMS[self.kind], "0") != "0"
        return has_scales or self.kind in ("Quantize", "Requantize")

    @property
    def mask(self) -> int:
        return int(self.parameters.get(FEATURE_MASK, 0))

    @property
    def computes(self) -> bool:
        return self.kind not in MOVERS and self.kind not in ("Input", "MemoryData")


def read_layers(param: Path) -> list[Layer]:
    rows = [line.split() for line in param.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    if rows[:1] != [[MAGIC]]:
        raise EquivError(f"{param.name} is not an ncnn .param file in text form")
    layers = []
    for kind, name, bottoms, tops, *rest in rows[2:]:
        reads, blobs = int(bottoms), int(bottoms) + int(tops)
        parameters = dict(entry.partition("=")[::2] for entry in rest[blobs:])
        layers.append(Layer(kind, name, rest[:reads], rest[reads:blobs], parameters))
    return layers


def write_layers(param: Path, layers: list[Layer]) -> None:
    rows = [MAGIC, f"{len(layers)} {sum(len(layer.tops) for layer in layers)}"]
    for layer in layers:
        blobs = [str(len(layer.bottoms)), str(len(layer.tops)), *layer.bottoms, *layer.tops]
        rows.append(" ".join([layer.kind, layer.name, *blobs, *map("=".join, layer.parameters.items())]))
    param.write_text("\n".join([*rows, ""]), encoding="utf-8")


def script_beside(param: Path) -> Path:
    return param.with_name(param.stem.removesuffix(".ncnn") + "_ncnn.py")


def batch_axes(script: Path) -> dict[str, int]:
    """From the script that pnnx writes beside the model, which is read as text and never run."""
    text = script.read_text(encoding="utf-8", errors="replace") if script.is_file() else ""
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", text)
    # Older releases squeeze the axis away instead.
    found += re.findall(r"\b(in\d+)\.squeeze\((\d+)\)", text) + re.findall(r"\((out\d+)\)\)\.unsqueeze\((\d+)\)", text)
    return dict.fromkeys(re.findall(r'\.(?:input|extract)\("(\w+)"', text), NO_BATCH) | {b: int(a) for b, a in found}


def integer_blobs(layers: list[Layer]) -> set[str]:
    """The blobs that hold int32: an embedding's indices, and whatever they are moved from or to."""
    blobs = {layer.bottoms[0] for layer in layers if layer.kind == "Embed"}
    # A reshape's further inputs only lend their sizes.
    moves = [{*m.bottoms[: None if m.kind == "Concat" else 1], *m.tops} for m in layers if m.kind in MOVERS]
    while reached := [move for move in moves if move & blobs and not move <= blobs]:
        blobs.update(*reached)
    return blobs


def input_blobs(layers: list[Layer]) -> list[str]:
    return [layer.tops[0] for layer in layers if layer.kind == "Input"]


def output_blobs(layers: list[Layer]) -> list[str]:
    """In the order of the model's results where pnnx numbered them, and otherwise as the file lists them."""
    tops = [top for layer in layers for top in layer.tops]
    if numbered := [top for top in tops if re.fullmatch(r"out\d+", top)]:
        return sorted(numbered, key=lambda name: int(name.removeprefix("out")))
    used = {bottom for layer in layers for bottom in layer.bottoms} | set(input_blobs(layers))
    return [top for top in tops if top not in used]
