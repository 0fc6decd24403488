"""One stream of results, judged by every rule."""

from dataclasses import dataclass

import torch

from benchmarks.verdicts import rules
from benchmarks.verdicts.faults import STRUCTURAL, faults
from equiv.backends.registry import backend_class


@dataclass(frozen=True)
class Trial:
    label: str
    precision: str
    passes: dict[str, bool]
    """By rule. For the calibrated one, whether no tensor mismatched."""
    used: float
    unjudged: bool
    """Calibration asked for a stated tolerance, which is neither a pass nor a catch."""
    kind: str = ""
    size: float = 0.0
    """Of a fault: how far it moves some tensor in float32, in multiples of PyTorch's own error."""


def correct_trials(subject, bench, floors, precision):
    for runtime in subject.runtimes:
        if precision in backend_class(runtime).precisions:
            actual = bench.results(bench.convert(runtime, precision))
            yield _judge(f"{subject.name} on {runtime}", bench, actual, floors, precision)
    if precision != "float32":
        yield _judge(f"{subject.name} on torch", bench, bench.in_pytorch(getattr(torch, precision)), floors, precision)


def fault_trials(subject, bench, floors, precision):
    """Half precision is tried on structural faults alone: the others are of the size of its rounding, or less."""
    exact = bench.in_pytorch(torch.float64)
    for fault in faults(subject, bench.reference.module, bench.case.seed):
        if precision == "float32" or fault.kind in STRUCTURAL:
            actual = bench.in_pytorch(torch.float32, fault)
            if size := rules.size(bench.expected, actual, exact):  # A change that moves nothing is no fault.
                if precision != "float32":
                    actual = bench.in_pytorch(getattr(torch, precision), fault)
                yield _judge(
                    f"{subject.name}, {fault.name}", bench, actual, floors, precision, kind=fault.kind, size=size
                )


def _judge(label, bench, actual, floors, precision, **fault):
    outcome, used = rules.calibrated(bench.expected, actual, floors, precision, bench.reference.state)
    unjudged = bool(outcome.unjudged) and outcome.verdict != "mismatch"
    passes = {rules.CALIBRATED: outcome.verdict != "mismatch"} | rules.constant_verdicts(
        bench.expected, actual, precision
    )
    return Trial(f"{label}, seed {bench.case.seed}", precision, passes, used, unjudged, **fault)
