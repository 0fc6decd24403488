"""Run the reference a few times with its rounding errors exaggerated, and see how far each element moves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from equiv.calibrate.fit import fit
from equiv.calibrate.noise import FORMATS, Noise
from equiv.calibrate.operators import Rounding
from equiv.calibrate.storage import Weights, recomputed, stored
from equiv.compare.limits import NoFloor
from equiv.compare.measure import real
from equiv.records.tensors import Array, Arrays, Precision, Step
from equiv.reference import TorchReference
from equiv.stream.loop import run
from equiv.stream.recording import Recording
from equiv.torch_internals import optimized_execution
from equiv.workers import counted

PROBES, QUICK_PROBES = 5, 4


def calibrate(
    build: Callable[[], TorchReference], recording: Recording, precision: Precision, *, thorough: bool = True
) -> Iterator[Arrays]:
    """Yield the packed floors of each step. Where the model cannot be calibrated, they say why."""
    with TemporaryDirectory(prefix="equiv-") as scratch, ExitStack() as open_files:
        probes, reason = _run_probes(build, recording, precision, thorough, Path(scratch))
        # Windows cannot remove the folder while a stream holds its file.
        streams = [open_files.enter_context(closing(iter(probe))) for probe in probes]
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
    build: Callable[[], TorchReference], recording: Recording, precision: Precision, thorough: bool, scratch: Path
) -> tuple[list[Recording], str]:
    """The probes' results, and the likely reason if some are of no use."""
    try:
        reference = build()
    except Exception as error:
        return [], f"building the model again for calibration raised {_describe(error)}"
    weights = Weights(reference)
    recordings: list[Recording] = []
    reason = "its shape depends on rounding"
    try:
        for seed in range(PROBES if thorough else QUICK_PROBES):
            for mirrored in (False, True):
                probe = _Probe(reference, weights, Noise(precision, seed, mirrored))
                steps = counted(probe.steps(recording), restart_clock=True)  # A probe is far slower than a run.
                recordings.append(Recording.write(scratch / str(len(recordings)), steps, ()))
                reason = probe.failure or reason
                # An element at an edge is crossed by one sign of the errors only, so such models get both.
                if not probe.rounding.jumped:
                    break
    finally:
        weights.restore()
    return recordings, reason


class _Probe:
    """The reference as some other correct runtime might run it."""

    def __init__(self, reference: TorchReference, weights: Weights, noise: Noise) -> None:
        self._reference = reference
        self._weights = weights
        self._noise = noise
        self.state = reference.state
        self.rounding = Rounding(noise)
        self.failure = ""

    def reset(self) -> None:
        self._weights.restore()
        with torch.inference_mode(), np.errstate(all="ignore"):
            self._reference.reset()
            self._weights.shake(self._noise)

    def __call__(self, arguments: Arrays, /) -> Arrays:
        # Inference mode shows the dispatch mode whole operators; TorchScript's optimiser would fuse some out of sight.
        with torch.inference_mode(), optimized_execution(False), np.errstate(all="ignore"):
            arguments = stored(self._noise, arguments)
            self._noise.rewind()
            with self.rounding:
                return self._reference(arguments)

    def steps(self, recording: Recording) -> Iterator[Step]:
        try:
            for _, results in run(self, self._feeds(recording)):
                yield Step({}, results)
        except Exception as error:
            self.failure = f"with simulated rounding the model raised {_describe(error)}"

    def _feeds(self, recording: Recording) -> Iterator[Arrays]:
        feeds = recording.feeds()
        if not isinstance(self._reference.case.state, dict):
            first = next(feeds)
            yield first | {name: recomputed(self._noise, first[name]) for name in self.state if name in first}
        yield from feeds


def _floor(expected: Array, probes: list[Array], precision: Precision) -> Array | None:
    if expected.dtype.kind in "biu" or not expected.size:
        return np.empty(0, np.uint8)
    usable = [real(probe) for probe in probes if probe.shape == expected.shape]
    if len(usable) < 3:
        return None
    stored_as = FORMATS["float16" if expected.dtype == np.float16 and precision == "float32" else precision]
    with np.errstate(all="ignore"):
        return fit(real(expected), usable, stored_as).pack()


def _describe(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1]}" if lines else type(error).__name__
