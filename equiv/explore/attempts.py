"""Trying one example: run the reference as far as it can be trusted, then hold the backend against it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from equiv.case import Schedule
from equiv.explore.space import Example
from equiv.isolation.failures import describe
from equiv.records.errors import StageError
from equiv.records.tensors import Array, Port, Step
from equiv.records.tolerance import Tolerance
from equiv.stream.recording import Recording
from equiv.trial import Converted, Entry, Outcome, Stream, Trial, Workshop, streams
from equiv.trial.bridge import Bridge, tensors_of
from equiv.trial.survey import graph_calls

MAX_BREAKDOWNS = 3
"""How often the reference may crash or hang its worker, since each time costs a restart or a whole time limit."""

FAILS = "the reference fails"
NOT_FINITE = "the reference is not finite"
NOT_EXPORTED = "a size is outside the exported ones"
TOO_WIDE = "rounding alone could explain any result"
TOO_TIGHT = "rounding alone exceeds the stated tolerance"


@dataclass(frozen=True)
class Obstacle:
    """Why a stream says nothing from some step on."""

    step: int
    reason: str
    detail: str = ""


@dataclass(frozen=True)
class Attempt:
    example: Example
    """What was run. An obstacle after step 0 makes it shorter than what was asked for."""
    outcome: Outcome = Outcome()  # noqa: RUF009  (it is frozen)
    error: StageError | None = None
    obstacle: Obstacle | None = None
    seconds: float = 0

    @property
    def failed(self) -> bool:
        # After a lost state an excess is no mismatch, but to discard it could let a broken model pass.
        return self.error is not None or self.outcome.mismatched or self.tolerance_used > 1

    @property
    def discarded(self) -> bool:
        return self.obstacle is not None and self.obstacle.step == 0

    @property
    def tolerance_used(self) -> float:
        return max((tensor.tolerance_used for tensor in self.outcome.tensors), default=0)


class Bench:
    """One converted model, which stays loaded from example to example."""

    def __init__(self, trial: Trial, entry: Entry, converted: Converted) -> None:
        self._trial = trial
        self._entry = entry
        self._converted = converted
        self._breakdowns = 0

    def attempt(self, example: Example, thorough: bool) -> Attempt:
        """`thorough` calibrates as a schedule of a case file is calibrated."""
        trial, obstacle = self._trial, None
        try:
            ports = self._converted.graph.signature.inputs
            obstacle = trial.with_reference(_first_obstacle, self._entry, example.schedule(), ports, trial.streams())
            if obstacle and obstacle.step == 0:
                return Attempt(example, obstacle=obstacle)
            example = example.first_steps(obstacle.step) if obstacle else example
            stream = self.record(example, thorough)
        except StageError as error:
            self._breakdowns += 1
            if self._breakdowns == MAX_BREAKDOWNS:
                raise StageError("reference", f"{error}\nThe search gave up, on {example.describe()}.") from None
            return Attempt(example, obstacle=Obstacle(0, FAILS, str(error)))
        try:
            return self._judge(Attempt(example, obstacle=obstacle), stream)
        finally:
            stream.recording.path.unlink()

    def record(self, example: Example, thorough: bool) -> Stream:
        return self._trial.with_reference(streams.record, example.schedule(), [self._entry.target.precision], thorough)

    def _judge(self, attempt: Attempt, stream: Stream) -> Attempt:
        started = time.monotonic()
        try:
            outcome = self._trial.compare(self._entry, self._converted, stream)
            if outcome.mismatched and self._is_only_rounding(attempt.example, stream):
                return replace(attempt, obstacle=Obstacle(0, TOO_TIGHT))
        except StageError as error:
            if error.stage != "run":  # No other input would fare better.
                raise
            return replace(attempt, error=error, seconds=time.monotonic() - started)
        if outcome.unjudged and not replace(attempt, outcome=outcome).failed:
            return replace(attempt, obstacle=Obstacle(0, TOO_WIDE, outcome.unjudged[0]))
        # Warnings such as that of a constant output would be about the example, not about the case.
        return replace(attempt, outcome=replace(outcome, warnings=()), seconds=time.monotonic() - started)

    def _is_only_rounding(self, example: Example, stream: Stream) -> bool:
        """A tolerance is stated for signals of ordinary size. No correct runtime keeps an `atol` on any louder one."""
        target, recording = self._entry.target, stream.recording
        if not (target.tolerance or self._trial.case.tolerance) or all(abs(p.level) == 1 for p in example.patterns):
            return False
        calibrated = dict.fromkeys((*recording.outputs, *recording.state), Tolerance())
        entry = replace(self._entry, target=target.model_copy(update={"tolerance": calibrated}))
        return self._trial.compare(entry, self._converted, stream).passed


def _first_obstacle(
    workshop: Workshop, entry: Entry, schedule: Schedule, ports: Sequence[Port], own: Sequence[Stream]
) -> Obstacle | None:
    greatest = float(np.finfo(np.float16).max) if entry.target.precision == "float16" else np.inf
    exempt = workshop.keep("tensors that are not finite", greatest, lambda: _not_finite(own, greatest))
    obstacles: list[Obstacle] = []

    def usable_steps() -> Iterator[Step]:
        count = 0
        try:
            for step in streams.live_steps(workshop, schedule):
                if any(name not in exempt and _exceeds(values, greatest) for name, values in step.expected.items()):
                    obstacles.append(Obstacle(count, NOT_FINITE))
                    return
                yield step
                count += 1
        except Exception as error:
            reason = NOT_FINITE if isinstance(error, streams.NotANumber) else FAILS
            obstacles.append(Obstacle(count, reason, describe(error)))

    recording = Recording.write(workshop.new_path(), usable_steps(), workshop.reference.state)
    try:
        if recording.steps:
            calls = graph_calls(Bridge(workshop.case, entry), Stream(_first(schedule, recording.steps), recording))
            inside = sum(1 for _ in takewhile(lambda call: _fits(ports, list(tensors_of(call).values())), calls))
            obstacles += [Obstacle(inside, NOT_EXPORTED)] if inside < recording.steps else []
    finally:
        recording.path.unlink()
    return obstacles[-1] if obstacles else None


def _first(schedule: Schedule, steps: int) -> Schedule:
    return schedule.model_copy(update={"chunks": schedule.chunks[:steps]} if schedule.chunks else {"steps": steps})


def _not_finite(own: Sequence[Stream], greatest: float) -> set[str]:
    """What holds infinity on the case's own schedules, as masked scores do, is meant to."""
    steps = (step for stream in own for step in stream.recording)
    return {name for step in steps for name, values in step.expected.items() if _exceeds(values, greatest)}


def _exceeds(values: Array, greatest: float) -> bool:
    return values.dtype.kind in "fc" and not (np.abs(values) < greatest).all()


def _fits(ports: Sequence[Port], arguments: Sequence[Array]) -> bool:
    for port, values in zip(ports, arguments, strict=True):
        spans = [port.dynamic.get(axis, (size, size)) for axis, size in enumerate(port.shape)]
        if values.ndim != len(spans) or not all(a <= n <= b for n, (a, b) in zip(values.shape, spans, strict=True)):
            return False
    return True
