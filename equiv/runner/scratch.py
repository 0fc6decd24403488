"""The temporary folder of one case. A run that is killed cannot remove its own, so a later run does."""

import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

PREFIX = "equiv-case-"
LOCK = "in-use.lock"
"""Held as long as the folder is needed. The system lets go of it when its holder dies."""
FILES = "files"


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


@cache
def _clear_abandoned(temporary: str) -> None:
    """Once in a process."""
    for folder in Path(temporary).glob(f"{PREFIX}*"):
        with suppress(Timeout, OSError):  # It is in use, or another user's.
            if (folder / FILES).exists():
                with FileLock(folder / LOCK, blocking=False):
                    pass
                shutil.rmtree(folder, ignore_errors=True)
