"""Run the reference a few times with its rounding errors exaggerated, and see how far each element moves."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import numpy as np
import torch

from equiv.calibrate.fit import fit
from equiv.calibrate.noise import FORMATS, ROUNDING, SINGLE, Noise, add, is_float, read
from equiv.calibrate.operators import Rounding
from equiv.calibrate.rules import is_exact
from equiv.compare.limits import NoFloor
from equiv.compare.measure import real
from equiv.records.tensors import Array, Arrays, Precision, Step
from equiv.stream.loop import Runner, run
from equiv.stream.recording import Recording

PROBES, QUICK_PROBES = 5, 4
DRAWN = 16
"""How far a seeded weight differs between machines, in float32 units of its tensor's lower quartile."""


class Reference(Runner, Protocol):
    @property
    def module(self) -> torch.nn.Module: ...


def calibrate(
    build: Callable[[], Reference], recording: Recording, precision: Precision, *, thorough: bool = True
) -> Iterator[Arrays]:
    """Yield the packed floors of each step. Where the model cannot be calibrated, they say why."""
    with TemporaryDirectory(prefix="equiv-") as scratch:
        probes, reason = _run_probes(build, recording, precision, thorough, Path(scratch))
        streams = [iter(probe) for probe in probes]
        explained: set[str] = set()
        for step in recording:
            results = [moved.expected for stream in streams if (moved := next(stream, None))]
            floors = {}
            for name, expected in step.expected.items():
                floor = _floor(expected, [result[name] for result in results if name in result], precision)
                if floor is None:  # Once is enough for the reason: floors are stored for every step.
                    floor = NoFloor("" if name in explained else reason).pack()
                    explained.add(name)
                floors[name] = floor
            yield floors


def _run_probes(
    build: Callable[[], Reference], recording: Recording, precision: Precision, thorough: bool, scratch: Path
) -> tuple[list[Recording], str]:
    """The probes' results, and the likely reason if some are of no use."""
    try:
        reference = build()
    except Exception as error:
        return [], f"building the model again for calibration raised {_describe(error)}"
    weights = [(tensor, tensor.detach().clone()) for tensor in _weights(reference.module)] if thorough else []
    recordings: list[Recording] = []
    reason = "its shape depends on rounding"
    try:
        for seed in range(PROBES if thorough else QUICK_PROBES):
            for mirrored in (False, True):
                probe = _Probe(reference, Noise(precision, seed, mirrored))
                probe.shake(weights)
                recordings.append(Recording.write(scratch / str(len(recordings)), probe.steps(recording), ()))
                reason = probe.failure or reason
                # An element at an edge is crossed by one sign of the errors only, so such models get both.
                if not probe.rounding.jumped:
                    break
    finally:
        _restore(weights)
    return recordings, reason


class _Probe:
    """The reference as some other correct runtime might run it."""

    def __init__(self, reference: Reference, noise: Noise) -> None:
        self._reference = reference
        self._noise = noise
        self.state = reference.state
        self.rounding = Rounding(noise)
        self.failure = ""

    def reset(self) -> None:
        self._reference.reset()

    def __call__(self, arguments: Arrays, /) -> Arrays:
        self._noise.rewind()
        # Inference mode shows the dispatch mode whole operators; TorchScript's optimiser would fuse some out of sight.
        with torch.inference_mode(), torch.jit.optimized_execution(False), np.errstate(all="ignore"), self.rounding:
            return self._reference(arguments)

    def steps(self, recording: Recording) -> Iterator[Step]:
        try:
            for _, results in run(self, map(self._stored, recording.feeds())):
                yield Step({}, results)
        except Exception as error:
            self.failure = f"with simulated rounding the model raised {_describe(error)}"

    def shake(self, weights: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Give the weights the last bits that another machine, or a narrower type, might."""
        _restore(weights)
        self._noise.rewind(stream=1)
        for tensor, _ in weights:
            values = read(tensor)
            errors = self._noise.relative(values, self._noise.rounding(tensor) / 2)
            sample = values.flat[:1024]
            if sample.min() < 0 < sample.max():  # A random draw errs by a share of its spread, not of its value.
                quartile = np.sort(np.abs(sample))[len(sample) // 4]
                errors += self._noise.draw(values, DRAWN * SINGLE.unit * quartile)
            with torch.no_grad():
                add(tensor, values, errors * ~is_exact(self._noise, values))

    def _stored(self, feed: Arrays) -> Arrays:
        """A half-precision runtime rounds its inputs before it does anything else."""
        if self._noise.format is SINGLE:
            return feed
        self._noise.rewind(stream=2)
        return {name: self._round(x) if x.dtype.kind == "f" else x for name, x in feed.items()}

    def _round(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            moved = values + self._noise.relative(values, ROUNDING * self._noise.format.unit)
            return np.where(is_exact(self._noise, values) | ~np.isfinite(moved), values, moved).astype(values.dtype)


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    tensors = (*module.parameters(), *module.buffers())
    return [x for x in tensors if is_float(x) and not x.is_complex() and x.numel() and x.is_contiguous()]


def _restore(weights: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    with torch.inference_mode():
        for tensor, original in weights:
            if tensor.shape == original.shape:
                tensor.copy_(original)


def _floor(expected: Array, probes: list[Array], precision: Precision) -> Array | None:
    if expected.dtype.kind in "biu" or not expected.size:
        return np.empty(0, np.uint8)
    usable = [real(probe) for probe in probes if probe.shape == expected.shape]
    if len(usable) < 3:
        return None
    expected = real(expected)
    unit, tiny = FORMATS[precision].unit, FORMATS[precision].tiny
    if expected.dtype == np.float16:
        unit, tiny = max(unit, FORMATS["float16"].unit), FORMATS["float16"].tiny
    with np.errstate(all="ignore"):
        spread = np.full(expected.shape, np.nan)
        for probe in usable:
            moved = np.abs(np.subtract(probe, expected, dtype=np.float64))
            # A probe that left a function's domain says nothing of how far a valid result can be.
            np.fmax(spread, moved, out=spread, where=moved < np.inf)
        spread[np.isnan(spread)] = np.inf
        return fit(expected, spread, unit, max(tiny * unit * 2, SINGLE.tiny * 4)).pack()


def _describe(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1]}" if lines else type(error).__name__
