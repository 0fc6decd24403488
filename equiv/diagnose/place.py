"""Finding the innermost module whose inputs agree and whose output does not."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from equiv.backends.named import NamedBackend
from equiv.diagnose import jobs
from equiv.diagnose.blame import TapResults, blame, upstream, worst_result
from equiv.diagnose.jobs import FailingSteps
from equiv.diagnose.run import DiagnosisRun
from equiv.diagnose.taps import Call, Tap
from equiv.records.errors import EquivError, StageError
from equiv.records.results import TensorResult
from equiv.records.tensors import Port
from equiv.usercode import first_line

MOST_CONVERSIONS = 3
PLAIN_RANK = 4


def place_in_variant(
    run: DiagnosisRun, entry: NamedBackend, where: FailingSteps, failing: Sequence[TensorResult]
) -> None:
    """The fault is there before any conversion, so PyTorch alone can find it."""
    runner = run.runner
    every, expected = runner.with_reference(jobs.watch_reference, where, entry.target.float_precision)
    own, reading = runner.with_model(jobs.read_variant, entry, where, expected)
    taps = upstream(every, failing)
    _require_fault(where, taps, reading)
    inner = [tap for tap in every if not tap.is_result]
    if inner and not any(tap.name in reading for tap in inner):
        raise EquivError("the variant and the reference have no module in common that they call alike")
    found = blame(taps, reading, failing, runner.case.root)
    # The code to read is the variant's.
    calls = [tap.call for tap in own if tap.call.path == found.module]
    run.add(replace(found, source=calls[0].source(runner.case.root)) if calls else found)


def place_in_conversion(
    run: DiagnosisRun, entry: NamedBackend, where: FailingSteps, failing: Sequence[TensorResult]
) -> None:
    runner = run.runner
    expected = runner.with_model(jobs.expect, entry, where)
    expected = replace(expected, taps=upstream(expected.taps, failing))
    original = jobs.Artifact(runner.convert(entry).artifact, where.plan.names.signature, where.names)
    reading = runner.with_runtime(jobs.read_backend, entry, original, expected.recording)
    _require_fault(where, expected.taps, reading)
    if not all(tap.is_result or tap.is_repeat for tap in expected.taps):
        reading = _read_exposed(run, entry, where, expected)
    run.add(blame(expected.taps, reading, failing, runner.case.root))


def _require_fault(where: FailingSteps, taps: Sequence[Tap], reading: TapResults) -> None:
    if worst_result(taps, reading) <= 1:
        raise EquivError(f"by itself, step {where.steps[-1]} is within what rounding explains, so none stands out")


def _read_exposed(
    run: DiagnosisRun, entry: NamedBackend, where: FailingSteps, expected: jobs.Expectation
) -> TapResults:
    """Expose as many taps as the backend can return while the fault still shows."""
    runner, ports = run.runner, expected.ports
    taps = [tap for tap in expected.taps if tap.name in ports and not (tap.is_result or tap.is_repeat)]
    taps = [tap for tap in taps if _is_portable(ports[tap.name])]
    obstacle, vanished = "no tensor inside the model can be exposed", False
    for _ in range(MOST_CONVERSIONS):
        if not taps:
            break
        run.check_clock()
        try:
            artifact = _exposed(run, entry, where, {tap: ports[tap.name] for tap in taps})
            reading = runner.with_runtime(jobs.read_backend, entry, artifact, expected.recording)
        except StageError as error:
            obstacle = (
                f"with its inner tensors exposed, the model fails at the stage '{error.stage}': {first_line(error)}"
            )
            plain = [tap for tap in taps if _is_plain(ports[tap.name])]
            taps = plain if len(plain) < len(taps) else _outer(taps)
            continue
        if worst_result(expected.taps, reading) > 1:
            if vanished:
                run.note("Exposing every module makes the mismatch vanish, so a fusion of modules is at fault.")
            return reading
        obstacle = "exposing the modules' tensors makes the mismatch vanish, so a fusion across modules is at fault"
        taps, vanished = _outer(taps), True
    raise EquivError(obstacle)


def _exposed(run: DiagnosisRun, entry: NamedBackend, where: FailingSteps, ports: Mapping[Tap, Port]) -> jobs.Artifact:
    """The entry's other schedules usually ask for the same taps, and share the conversion."""
    key = "exposed", entry.name, tuple(tap.name for tap in ports)
    return run.runner.once(key, lambda: run.runner.with_converter(jobs.expose, entry, where, ports))


def _is_portable(port: Port) -> bool:
    return np.dtype(port.dtype).kind in "fiub" and all(port.shape)


def _is_plain(port: Port) -> bool:
    return port.dtype == "float32" and 1 <= len(port.shape) <= PLAIN_RANK


def _outer(taps: Sequence[Tap]) -> list[Tap]:
    """Without those of the innermost calls."""
    callers: set[Call | None] = {tap.call.caller for tap in taps}
    return [tap for tap in taps if tap.call in callers]
