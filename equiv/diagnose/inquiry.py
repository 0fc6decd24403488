"""One diagnosis in progress: what it has found, and the time that it has left."""

import copy
import math
import os
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from equiv.isolation.failures import describe
from equiv.records.errors import EquivError
from equiv.records.results import Diagnosis
from equiv.trial import Trial

LEAST_SECONDS = 60.0
"""Enough for any small model on a busy machine, so that what is found does not depend on the load."""
COST_MULTIPLE = 4


class OutOfTime(Exception):
    """No `StageError`, which the trial would remember as the outcome of a job."""


class Inquiry:
    def __init__(self, trial: Trial) -> None:
        self.diagnosis = Diagnosis()
        self._started = time.monotonic()
        self._settings = trial.settings
        self._allowed = trial.settings.timeout
        # It shares all that the trial has done. Raising from `progress` ends the worker that is running.
        self.trial = copy.copy(trial)
        self.trial.settings = replace(trial.settings, progress=self._watch_clock)

    def limit(self, cost: float) -> None:
        """Keep within a small multiple of what the check itself took, in seconds."""
        self._allowed = min(self._allowed, LEAST_SECONDS + COST_MULTIPLE * cost)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def check_clock(self) -> None:
        if self.elapsed > self._allowed:
            raise OutOfTime(f"the diagnosis used up its {math.ceil(self._allowed)} s")

    def add(self, found: Diagnosis) -> None:
        known = self.diagnosis
        placed = known if found.module is None else found
        notes, advice = known.notes + found.notes, known.advice + found.advice
        self.diagnosis = Diagnosis(found.cause or known.cause, placed.module, placed.source, notes, advice)

    def note(self, sentence: str) -> None:
        self.add(Diagnosis(notes=(sentence,)))

    @contextmanager
    def attempt(self, failure: str) -> Iterator[None]:
        """Whatever goes wrong inside becomes a note that starts with these words."""
        try:
            yield
        except Exception as error:
            self.note(f"{failure}: {gist(error)}.")

    def _watch_clock(self, activity: str) -> None:
        self._settings.progress(activity)
        self.check_clock()


def gist(error: Exception) -> str:
    """Its first line."""
    text = str(error) if isinstance(error, EquivError | OutOfTime) else describe(error)
    if os.environ.get("EQUIV_TRACEBACK"):
        return text
    line = text.strip().partition("\n")[0].removesuffix(" The end of its output:")
    return textwrap.shorten(line, 240, placeholder=" [...]").rstrip(".")
