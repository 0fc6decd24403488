"""Failures that the user is meant to read. Their text is the whole message; none is shown with our traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

Stage = Literal["reference", "golden", "convert", "load", "run", "compare"]


class EquivError(Exception):
    """Something is wrong, and the message says what and how to mend it."""


class CaseError(EquivError):
    """A mistake in a case."""


class StageError(EquivError):
    """A check could not get past a stage."""

    def __init__(self, stage: Stage, message: str) -> None:
        super().__init__(stage, message)
        self.stage = stage
        self.message = message

    def __str__(self) -> str:
        return self.message


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or lists them when none is near."""
    valid = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower()[:100], valid, n=1):
        return f"Did you mean '{valid[nearest[0]]}'?"
    return f"Choose from: {', '.join(list(valid.values())[:40])}." if valid else "There is nothing to choose from."
