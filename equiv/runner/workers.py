"""The workers of one case. Code that may patch torch never shares a process with what it could mislead."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from equiv.backends.named import NamedBackend
from equiv.runner.memo import holding
from equiv.workers import OUR_IMPORTS, TORCH_IMPORTS, Imports, Surroundings, Worker


def converter_imports(entry: NamedBackend) -> Imports:
    return _with(TORCH_IMPORTS, *entry.create().converter_imports())


def runtime_imports(entry: NamedBackend) -> Imports:
    modules = () if entry.device else entry.create().runtime_imports()
    # An adapter usually shares a file with a model.
    base = TORCH_IMPORTS if "torch" in modules or entry.target.adapter else OUR_IMPORTS
    return _with(base, *(module for module in modules if module != "torch"))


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
