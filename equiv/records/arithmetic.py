"""How a runtime really computes, which chooses among the noise floors of one precision."""

from typing import Literal

Arithmetic = Literal["ieee", "arm"]
"""
- `ieee`: each operator works in float32 and rounds correctly, or nearly, whatever type it stores. That is every
  runtime on x86, PyTorch everywhere, and ONNX Runtime in float32 on ARM.
- `arm`: reciprocals and their roots come from NEON's estimates. In float16, sums and activations are also worked out
  in float16. That is ncnn on ARM, and ONNX Runtime in float16 on an ARM core that has float16 arithmetic.
"""
