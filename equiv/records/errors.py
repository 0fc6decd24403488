"""Failures that the user is meant to read. Their text is the whole message; none is shown with our traceback.

Code tells one kind of failure from another by its type, never by its words.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

Stage = Literal["reference", "golden", "convert", "load", "run", "compare"]


class EquivError(Exception):
    """Something is wrong, and the message says what and how to mend it."""


class CaseError(EquivError):
    """A mistake in a case."""

    line: int | None = None
    """Of the case file, where it is known."""


class StageError(EquivError):
    """A check could not get past a stage. Whatever fails in a worker comes back as one of these."""

    def __init__(self, stage: Stage, message: str) -> None:
        super().__init__(stage, message)
        self.stage = stage
        self.message = message
        self.output = ""
        """The end of what the worker printed, where that may explain it."""
        self.step = 0
        """The step at which a runtime raised."""
        self.raised_at: tuple[str, int] | None = None
        """The file and line of the user's code at which a converter raised."""

    def __str__(self) -> str:
        return f"{self.message}\nThe end of its output:\n{self.output}" if self.output else self.message


class CaseErrorAtStage(StageError, CaseError):
    """A mistake in a case that showed only once a worker ran it."""


class TimedOut(StageError):
    """A worker did not answer within the time limit."""


class Killed(StageError):
    """The system killed a worker, as it does when memory runs out."""


class DeviceError(StageError):
    """A device, or the way to it, failed. That says nothing about the model."""


class NotANumber(StageError):
    """The reference yielded NaN, and the case does not allow it."""


class LfsPointer(EquivError):
    """A file holds Git LFS's stand-in, not its content."""


class GoldenNeedsUpdate(StageError):
    """The golden is missing, outdated or damaged, and `--equiv-update` would write it."""

    problem = ""
    """What is wrong with it, as in "is cut short"."""

    @classmethod
    def because(cls, shown_as: str, problem: str, fix: str = "") -> "GoldenNeedsUpdate":
        error = cls("golden", f"the golden {shown_as} {problem}" + (f"; {fix}" if fix else ""))
        error.problem = problem
        return error


class GoldenIsProtected(StageError):
    """The golden cannot be read here, yet someone relies on it, so an update leaves it alone."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or lists them when none is near."""
    valid = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower()[:100], valid, n=1):
        return f"Did you mean '{valid[nearest[0]]}'?"
    return f"Choose from: {', '.join(list(valid.values())[:40])}." if valid else "There is nothing to choose from."


def draws_random_numbers(where: str) -> str:
    return (
        f"the model draws random numbers {where}, and no runtime would draw the same ones.\n"
        "Pass the noise in as an input, or turn it off for the check, as a noise scale of 0 does."
    )
