"""Core ML: one conversion, run by Apple's runtime on macOS and by an interpreter of its program anywhere."""

from equiv.backends.coreml.backend import CoreML, CoreMLOptions, CoreMLProgram

__all__ = ["CoreML", "CoreMLOptions", "CoreMLProgram"]
