"""What must be installed before a reference can run."""

from importlib.util import find_spec


def missing_for_onnx() -> str | None:
    """Why an ONNX file cannot be the reference here."""
    if all(map(find_spec, ("onnx", "onnx_ir", "onnxruntime"))):
        return None
    return "an ONNX file needs ONNX Runtime; install the extra `pytest-equiv[onnxruntime]`"
