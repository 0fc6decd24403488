"""Kinds of ONNX operator, by name."""

import re

# These only move or pick elements, so their type says nothing of the arithmetic.
MOVERS = frozenset(
    """
    Cast Clip Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND
    Identity If IsInf IsNaN Loop Max Min Pad Reshape ReverseSequence Scan ScatterElements ScatterND Shape Size Slice
    SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where
    """.split()  # noqa: SIM905
)


def is_quantized_operator(name: str) -> bool:
    return bool(re.search(r"[qQ]uantize|Integer|^Q[A-Z]|NBits|Bnb4", name))
