"""A digest of all that a stream's floors follow from, other than its feeds and the CPU.

The probes meet the CPU's own rounding too, so another CPU draws other floors, at times several times as wide. Comparing
floors cannot tell that from a change of the model. This can.
"""

import hashlib
from pathlib import Path

from equiv.calibrate.probes import unordered_axes
from equiv.compare.calibration import Calibration
from equiv.reference import TorchReference
from equiv.reference.arrays import to_torch
from equiv.reference.provenance import computation_digest
from equiv.stream.recording import Recording
from equiv.workers import counted

METHOD = ("calibrate/*.py", "reference/onnx/*.py")
"""The code that finds floors."""


def basis_digest(reference: TorchReference, calibrated: Recording) -> str:
    """Empty if some of the model's arithmetic is out of sight."""
    if _has_unseen_arithmetic(calibrated):
        return ""
    case, module = reference.case, reference.module
    calls = (
        to_torch(call[name] for name in module.arguments) for call in counted(calibrated.calls(), restart_clock=True)
    )
    reference.reset()
    try:
        computation = computation_digest(module, calls)
    except Exception:  # Not every model can be watched, and its floors can still be compared.
        return ""
    has_stored_weights = bool(case.model.file or case.model.weights)
    parts = [computation, has_stored_weights, case.states_its_state, unordered_axes(case, calibrated), _method()]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _has_unseen_arithmetic(calibrated: Recording) -> bool:
    first = next(iter(calibrated))
    return any(Calibration.unpack(packed).unseen for floors in first.floors.values() for packed in floors.values())


def _method() -> list[str]:
    package = Path(__file__).parents[1]
    return [file.read_text(encoding="utf-8") for pattern in METHOD for file in sorted(package.glob(pattern))]
