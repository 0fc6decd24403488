"""Work that is done once for a case, whichever thread asks first."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from equiv.records.errors import StageError

T = TypeVar("T")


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
