"""Finding the innermost module whose inputs agree and whose output does not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from equiv.diagnose import jobs
from equiv.diagnose.blame import Reading, blame, upstream, worst_result
from equiv.diagnose.inquiry import Inquiry, gist
from equiv.diagnose.jobs import Scene
from equiv.diagnose.taps import Call, Tap
from equiv.records.errors import EquivError, StageError
from equiv.records.results import TensorResult
from equiv.records.tensors import Port

MOST_CONVERSIONS = 3
PLAIN_RANK = 4


def place_in_variant(inquiry: Inquiry, scene: Scene, failing: Sequence[TensorResult]) -> None:
    """The fault is there before any conversion, so PyTorch alone can find it."""
    trial = inquiry.trial
    every, own, reading = trial.with_reference(jobs.read_variant, scene)
    taps = upstream(every, failing)
    _require_fault(scene, taps, reading)
    inner = [tap for tap in every if not tap.is_result]
    if inner and not any(tap.name in reading for tap in inner):
        raise EquivError("the variant and the reference have no module in common that they call alike")
    found = blame(taps, reading, failing, trial.case.root)
    # The code to read is the variant's.
    calls = [tap.call for tap in own if tap.call.path == found.module]
    inquiry.add(replace(found, source=calls[0].source(trial.case.root)) if calls else found)


def place_in_conversion(inquiry: Inquiry, scene: Scene, failing: Sequence[TensorResult]) -> None:
    trial = inquiry.trial
    expected = trial.with_reference(jobs.expect, scene)
    expected = replace(expected, taps=upstream(expected.taps, failing))
    original = jobs.Artifact(trial.convert(scene.entry).artifact, scene.plan.graph.signature, scene.names)
    reading = trial.with_runtime(jobs.read_backend, scene.entry, original, expected.recording)
    _require_fault(scene, expected.taps, reading)
    if not all(tap.is_result or tap.is_repeat for tap in expected.taps):
        reading = _read_exposed(inquiry, scene, expected)
    inquiry.add(blame(expected.taps, reading, failing, trial.case.root))


def _require_fault(scene: Scene, taps: Sequence[Tap], reading: Reading) -> None:
    if worst_result(taps, reading) <= 1:
        raise EquivError(f"by itself, step {scene.steps[-1]} is within what rounding explains, so none stands out")


def _read_exposed(inquiry: Inquiry, scene: Scene, expected: jobs.Expectation) -> Reading:
    """Expose as many taps as the backend can return while the fault still shows."""
    trial, ports = inquiry.trial, expected.ports
    taps = [tap for tap in expected.taps if tap.name in ports and not (tap.is_result or tap.is_repeat)]
    taps = [tap for tap in taps if _is_portable(ports[tap.name])]
    obstacle, vanished = "no tensor inside the model can be exposed", False
    for _ in range(MOST_CONVERSIONS):
        if not taps:
            break
        inquiry.check_clock()
        try:
            artifact = trial.with_reference(jobs.expose, scene, taps, [ports[tap.name] for tap in taps])
            reading = trial.with_runtime(jobs.read_backend, scene.entry, artifact, expected.recording)
        except StageError as error:
            obstacle = f"with its inner tensors exposed, the model fails at the stage '{error.stage}': {gist(error)}"
            plain = [tap for tap in taps if _is_plain(ports[tap.name])]
            taps = plain if len(plain) < len(taps) else _outer(taps)
            continue
        if worst_result(expected.taps, reading) > 1:
            if vanished:
                inquiry.note("Exposing every module makes the mismatch vanish, so a fusion of modules is at fault.")
            return reading
        obstacle = "exposing the modules' tensors makes the mismatch vanish, so a fusion across modules is at fault"
        taps, vanished = _outer(taps), True
    raise EquivError(obstacle)


def _is_portable(port: Port) -> bool:
    return np.dtype(port.dtype).kind in "fiub" and all(port.shape)


def _is_plain(port: Port) -> bool:
    return port.dtype == "float32" and 1 <= len(port.shape) <= PLAIN_RANK


def _outer(taps: Sequence[Tap]) -> list[Tap]:
    """Without those of the innermost calls."""
    callers: set[Call | None] = {tap.call.caller for tap in taps}
    return [tap for tap in taps if tap.call in callers]
