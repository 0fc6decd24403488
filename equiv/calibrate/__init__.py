"""Noise floors: how far rounding alone can move each tensor, found from the reference and nothing else."""

from equiv.calibrate.probes import calibrate

__all__ = ["calibrate"]
