"""Streams of results, right and wrong, each judged by every rule."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.verdicts import arm, rules
from benchmarks.verdicts.faults import STRUCTURAL, distortions, faults
from benchmarks.verdicts.models import Spectrum
from equiv.backends import registry
from equiv.records.errors import EquivError

DISTORTION = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}
CORRECT, REAL_FAULT, NO_LOAD = "", "real", "does not load"


@dataclass(frozen=True)
class Trial:
    label: str
    precision: str
    on_arm: bool
    kind: str
    """Of the fault, or `CORRECT`."""
    verdict: str
    used: float
    constants: dict[str, bool]
    """Whether it passes each fixed rule."""
    size: float = 0.0
    """Of a fault: how far it moves some tensor in float32, in multiples of PyTorch's own error."""


class Trials:
    """Those of one subject, seed and precision. `device` is an `Arm`, or None."""

    def __init__(self, subject, bench, precision, device):
        self._subject, self._bench, self._precision, self._arm = subject, bench, precision, device
        self._floors = bench.floors(precision)
        self._a_correct_stream = bench.expected  # Until a runtime gives one.

    def __iter__(self):
        for runtime in self._subject.runtimes:
            if self._precision in registry.backend_class(runtime).precisions:
                with tempfile.TemporaryDirectory() as directory:
                    yield from self._conversions(runtime, Path(directory))
        if self._precision != "float32" and not self._has_fourier_transform:
            self._a_correct_stream = self._bench.in_pytorch(getattr(torch, self._precision))
            yield self._judge("on torch", CORRECT, self._a_correct_stream)
        for name, kind, actual, size in (*self._seeded_faults(), *self._distortions()):
            yield self._judge(name, kind, actual, size=size)
            if self._arm:  # The same wrong results, against ARM's wider floors.
                yield self._judge(name, kind, actual, "arm", on_arm=True, size=size)

    @property
    def _has_fourier_transform(self):
        """PyTorch has none in half precision."""
        return any(isinstance(part, Spectrum) for part in self._bench.reference.module.modules())

    def _conversions(self, runtime, directory):
        bench = self._bench
        try:
            target, artifact = bench.convert(runtime, self._precision, self._subject.exporter, directory)
            self._a_correct_stream = bench.on_session(registry.create(runtime, target).load(artifact, bench.signature))
        except Exception as error:
            yield self._not_loaded(f"on {runtime}", error, on_arm=False)
            return
        yield self._judge(f"on {runtime}", CORRECT, self._a_correct_stream)
        if self._arm and runtime in arm.RUNTIMES:
            yield self._on_arm(target, artifact)

    def _on_arm(self, target, artifact):
        name = f"on {target.use}"
        is_wrong = self._precision == "float16" and target.use in self._subject.wrong_on_arm
        try:
            session = self._arm.load(target, artifact, self._bench.signature, with_winograd=is_wrong)
        except EquivError as error:
            return self._not_loaded(name, error, on_arm=True)
        actual = self._bench.on_session(session)
        kind = REAL_FAULT if is_wrong else CORRECT
        return self._judge(name, kind, actual, session.execution().arithmetic, on_arm=True)

    def _not_loaded(self, name, error, on_arm):
        return Trial(f"{self._label(name)}: {str(error)[:160]}", self._precision, on_arm, NO_LOAD, "error", 0, {})

    def _seeded_faults(self):
        """Half precision is tried on structural faults alone: the others are of the size of its rounding, or less."""
        bench = self._bench
        for fault in faults(self._subject, bench.reference.module, bench.case.seed):
            if self._precision == "float32" or fault.kind in STRUCTURAL:
                actual = bench.in_pytorch(torch.float32, fault)
                if size := rules.size(bench.expected, actual, bench.exact):  # A change that moves nothing is no fault.
                    if self._precision != "float32":
                        actual = bench.in_pytorch(getattr(torch, self._precision), fault)
                    yield fault.name, fault.kind, actual, size

    def _distortions(self):
        bench, size = self._bench, DISTORTION[self._precision]
        for kind, actual in distortions(self._a_correct_stream, bench.reference.outputs, size, bench.case.seed):
            yield f"{kind} of {size:.1%}", kind, actual, rules.size(bench.expected, actual, bench.exact)

    def _judge(self, name, kind, actual, arithmetic="ieee", on_arm=False, size=0.0):
        bench, precision = self._bench, self._precision
        result = rules.calibrated(bench.expected, actual, self._floors, precision, bench.reference.state, arithmetic)
        constants = rules.constant_verdicts(bench.expected, actual, precision)
        return Trial(self._label(name), precision, on_arm, kind, result.verdict, result.tolerance_used, constants, size)

    def _label(self, name):
        return f"{self._subject.name}, {name}, seed {self._bench.case.seed}"
