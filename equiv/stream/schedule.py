"""Where each step of a schedule lies in the signal."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, repeat

from equiv.case import Schedule
from equiv.case.fields import MAX_STEPS
from equiv.records.errors import EquivError


@dataclass(frozen=True)
class Window:
    step: int
    offset: int
    chunk: int
    left: int
    right: int
    end: int | None
    """Where the signal ends, if it does."""

    @property
    def start(self) -> int:
        return self.offset - self.left

    @property
    def stop(self) -> int:
        return self.offset + self.chunk + self.right

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def valid(self) -> range:
        """The frames that lie inside the signal."""
        return range(max(self.start, 0), self.stop if self.end is None else min(self.stop, self.end))


def windows(schedule: Schedule, end: int | None) -> Iterator[Window]:
    chunk = schedule.chunk or 1
    sizes = schedule.chunks or islice(chain([schedule.first or chunk], repeat(chunk)), schedule.steps)
    counted = bool(schedule.chunks or schedule.steps)
    if not counted and end and end // chunk > MAX_STEPS:
        raise EquivError(f"{end:,} frames make more than the limit of {MAX_STEPS:,} steps; set 'steps'")
    offset = 0
    for step, size in zip(count(), sizes):
        remaining = size if end is None else end - offset
        if remaining <= 0 or (remaining < size and schedule.tail == "drop"):
            if counted or step == 0:
                fix = "shorten the schedule" + (", or set 'tail: pad' or 'tail: short'" if remaining > 0 else "")
                raise EquivError(f"step {step} needs frames up to {offset + size}, but the signal has {end}; {fix}")
            return
        size = min(size, remaining) if schedule.tail == "short" else size
        yield Window(step, offset, size, schedule.left, schedule.right, end)
        offset += size
