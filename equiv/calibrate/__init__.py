"""Noise floors: how far rounding alone can move each tensor, found from the reference and nothing else."""

from equiv.calibrate.basis import basis_digest
from equiv.calibrate.probes import calibrate

__all__ = ["basis_digest", "calibrate"]
