"""Building the PyTorch model, and giving it a flat, named signature."""

from equiv.reference.runner import TorchReference

__all__ = ["TorchReference"]
