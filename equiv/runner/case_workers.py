"""What one case holds while it runs: its workers, its scratch folder and its memory of finished work.

Code that may patch torch never shares a process with what it could mislead.
"""

import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from equiv.backends.entry import Entry
from equiv.records.errors import StageError
from equiv.workers import OUR_IMPORTS, TORCH_IMPORTS, Imports, Surroundings, Worker

T = TypeVar("T")


PREFIX = "equiv-case-"
LOCK = "in-use.lock"
"""Held as long as the folder is needed. The system lets go of it when its holder dies."""
FILES = "files"


class Memo:
    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}
        self._done: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T], while_waiting: Callable[[], None]) -> T:
        """A `StageError` is remembered like a result, so that a hang is waited for only once."""
        with holding(self._locks.setdefault(key, threading.Lock()), while_waiting):
            if key not in self._done:
                try:
                    self._done[key] = make()
                except StageError as error:
                    self._done[key] = error
        if isinstance(self._done[key], StageError):
            raise self._done[key]
        return self._done[key]  # type: ignore[no-any-return]


@contextmanager
def holding(lock: threading.Lock, while_waiting: Callable[[], None]) -> Iterator[None]:
    while not lock.acquire(timeout=0.25):
        while_waiting()
    try:
        yield
    finally:
        lock.release()


def converter_imports(entry: Entry) -> Imports:
    return _with(TORCH_IMPORTS, *entry.create().converter_imports())


def runtime_imports(entry: Entry) -> Imports:
    modules = () if entry.device else entry.create().runtime_imports()
    # An adapter usually shares a file with a model.
    base = TORCH_IMPORTS if "torch" in modules or entry.target.adapter else OUR_IMPORTS
    return _with(base, *(module for module in modules if module != "torch"))


def file_reader_imports(entry: Entry) -> Imports:
    suffixes = {file.suffix.lower() for file in entry.target.artifact_files}
    readers = [package for suffix, package in ((".onnx", "onnx"), (".mlpackage", "coremltools")) if suffix in suffixes]
    return _with(TORCH_IMPORTS, *readers)


def _with(base: Imports, *modules: str) -> Imports:
    return (*base, modules) if modules else base


@dataclass
class _Seat:
    """Holds one worker at a time, as models are large."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    owner: str | None = None
    worker: Worker | None = None

    def vacate(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


class CaseWorkers:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._seats: dict[str, _Seat] = {}

    @contextmanager
    def kept(
        self, seat_name: str, owner: str | None, imports: Imports, while_waiting: Callable[[], None]
    ) -> Iterator[Worker]:
        """The worker in this seat, or a fresh one if that has died or has served another backend than `owner`."""
        seat = self._seats.setdefault(seat_name, _Seat())
        with holding(seat.lock, while_waiting):
            if seat.worker is None or seat.owner != owner or not seat.worker.is_alive:
                seat.vacate()
                seat.owner, seat.worker = owner, Worker(imports, self._surroundings)
            yield seat.worker

    def fresh(self, imports: Imports) -> "closing[Worker]":
        """A worker for one job."""
        return closing(Worker(imports, self._surroundings))

    def retire(self, seat_name: str) -> None:
        if seat := self._seats.get(seat_name):
            with seat.lock:
                seat.vacate()

    def close(self) -> None:
        for seat_name in list(self._seats):
            self.retire(seat_name)


class Scratch:
    def __init__(self) -> None:
        _clear_abandoned(tempfile.gettempdir())
        self._folder = Path(tempfile.mkdtemp(prefix=PREFIX))
        self._lock = FileLock(self._folder / LOCK, thread_local=False)
        self._lock.acquire()
        self.path = self._folder / FILES
        self.path.mkdir()  # Only now, so that a folder which has this is either locked or abandoned.

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)


def start_of_every_scratch(scratch: Path) -> str:
    """A part of an application has one of its own, and reads its calls from the application's."""
    return str(scratch.parent.with_name(PREFIX))


@cache
def _clear_abandoned(temporary: str) -> None:
    """Once in a process."""
    for folder in Path(temporary).glob(f"{PREFIX}*"):
        with suppress(Timeout, OSError):  # It is in use, or another user's.
            if (folder / FILES).exists():
                with FileLock(folder / LOCK, blocking=False):
                    pass
                shutil.rmtree(folder, ignore_errors=True)
