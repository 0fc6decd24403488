"""An ONNX file in the place of a PyTorch model."""

from equiv.reference.onnx.module import OnnxModule, open_file

__all__ = ["OnnxModule", "open_file"]
