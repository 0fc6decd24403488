"""Sending one case's jobs to the workers, and remembering what they gave."""

import shutil
import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from uuid import uuid4

import cloudpickle

from equiv import golden
from equiv.backends.registry import kind_of
from equiv.case import Case
from equiv.isolation import workers
from equiv.isolation.cache import Cache, Facts
from equiv.records.errors import CaseError, Stage, StageError
from equiv.trial import conversion, goldens, running, streams
from equiv.trial.conversion import Converted
from equiv.trial.goldens import Baseline
from equiv.trial.judging import Entry, Outcome
from equiv.trial.streams import Stream
from equiv.trial.workshop import Workshop, work

T = TypeVar("T")
P = ParamSpec("P")

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Settings:
    golden: Path | None = None
    """The folder of goldens. Without one, backends are held against the live reference."""
    update: bool = False
    timeout: float = DEFAULT_TIMEOUT
    cache: Cache | None = None
    progress: workers.Progress = lambda activity: None


class Trial:
    """Every method raises `StageError`. A failure is remembered like a result, so a hang is waited for only once."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self.case = case
        self.settings = settings
        try:
            self._pickled_case = cloudpickle.dumps(case)
        except Exception as error:
            raise CaseError(
                f"the case cannot be sent to a worker ({error}); give a function that builds the model"
            ) from None
        self.scratch = Path(tempfile.mkdtemp(prefix="equiv-"))
        self._done: dict[Hashable, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)  # On Windows, a worker may still hold a model open.

    def with_reference(self, job: Callable[Concatenate[Workshop, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a job in the worker that holds the PyTorch model."""
        return self._send(workers.reference_worker(), "reference", lambda workshop: job(workshop, *args, **kwargs))

    def with_runtime(
        self, job: Callable[Concatenate[Workshop, Entry, P], T], entry: Entry, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a job in the worker of this entry's backend."""
        worker = workers.runtime_worker(kind_of(entry.name, entry.target))
        try:
            return self._send(worker, "load", lambda workshop: job(workshop, entry, *args, **kwargs))
        except StageError as error:
            # Native runtimes print their reasons.
            raise StageError(error.stage, error.message + (worker.output() if worker.alive else "")) from None

    def retire_runtime(self, entry: Entry) -> None:
        """After wrong results, a runtime's memory is not to be trusted with the next item."""
        workers.retire(kind_of(entry.name, entry.target))

    def baseline(self, schedule: str) -> Baseline:
        return self._once(("baseline", schedule), partial(self._baseline, schedule))

    def streams(self) -> Sequence[Stream]:
        """Every schedule, whichever items were selected. One on which the reference fails is left to its own items."""
        return self._once("streams", lambda: [s for name in self.case.schedules if (s := self._stream(name))])

    def convert(self, entry: Entry) -> Converted:
        """The entry's model converted, or its ready-made artifact."""
        return self._once(("convert", entry.name, repr(entry.target)), partial(self._convert, entry))

    def compare(self, entry: Entry, converted: Converted, stream: Stream, own_state: bool = True) -> Outcome:
        return self.with_runtime(running.compare, entry, converted, stream, own_state)

    def new_path(self) -> Path:
        return self.scratch / uuid4().hex

    def _send(self, worker: workers.Worker, stage: Stage, job: Callable[[Workshop], T]) -> T:
        call = partial(work, self.scratch, self._pickled_case, cloudpickle.dumps(job))
        return worker.call(call, stage, self.settings.timeout, self.settings.progress)  # type: ignore[no-any-return]

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._done:
            try:
                self._done[key] = make()
            except StageError as error:
                self._done[key] = error
        if isinstance(self._done[key], StageError):
            raise self._done[key]
        return self._done[key]  # type: ignore[no-any-return]

    def _baseline(self, name: str) -> Baseline:
        schedule = self.case.schedules[name]
        if self.settings.golden is None or self.case.path is None:
            return self.with_reference(goldens.live, schedule)
        path = golden.golden_path(self.settings.golden, self.case.root, self.case.path, name)
        if not self.settings.update:
            return self.with_reference(goldens.replay, schedule, path)
        with golden.lock(path):
            return self.with_reference(goldens.update, schedule, path)

    def _stream(self, name: str) -> Stream | None:
        # A baseline will be needed anyway, but one that has to be calibrated or written waits for its own items.
        if ("baseline", name) in self._done or (self.settings.golden and not self.settings.update):
            try:
                return self.baseline(name).stream
            except StageError as error:
                if error.stage != "golden":
                    return None
        with suppress(StageError):
            return self.with_reference(streams.record, self.case.schedules[name])
        return None

    def _convert(self, entry: Entry) -> Converted:
        cache = self.settings.cache
        if not self.streams():
            raise StageError("reference", "the reference fails on every schedule, so there is nothing to convert")
        plan = self.with_reference(conversion.plan, entry, self.streams(), cache is not None)
        if entry.target.artifact:
            return Converted(entry.target.artifact, plan.graph)
        directory = self.new_path()
        directory.mkdir()

        def make() -> Facts:
            return self.with_reference(conversion.convert, entry, plan, directory)

        facts = cache.fetch(plan.key, directory, make) if cache and plan.key else make()
        return Converted(directory / facts["artifact"], plan.graph, tuple(facts["notes"]), facts["seconds"])
