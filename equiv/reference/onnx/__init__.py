"""An ONNX file in the place of a PyTorch model."""

from equiv.reference.onnx.module import OnnxModule

__all__ = ["OnnxModule"]
