"""Noting what a process reads while it builds and converts a model.

Native code opens files unseen. What it reads shows in the model's digests instead, which are part of the cache key.
"""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import wraps
from importlib.util import find_spec, source_from_cache
from pathlib import Path
from traceback import walk_stack
from typing import Any

from equiv.workers import Surroundings
from equiv.workers.cache.readings import Checkout, Kind, Reader, Reading, module_files
from equiv.workers.usercode.origins import is_installed, is_ours, is_pythons, is_users

SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
UNSEEN_READS = {
    "subprocess.Popen": "starts another program",
    "os.system": "starts another program",
    "os.posix_spawn": "starts another program",
    "os.fork": "starts another process",
    "socket.connect": "uses the network",
    "sqlite3.connect": "opens a database",
}


class ReadWatcher:
    """Its hooks cannot be taken out again, so it is for a process that converts once and ends."""

    def __init__(self, scratch: str, root: Path) -> None:
        """`scratch` is how the paths of our own temporary files start."""
        self.why_uncached = ""
        """Why the readings may be incomplete, if they may."""
        self._surroundings = Surroundings.current()
        self._reader = Reader(self._surroundings, Checkout(str(root)))
        self._found: dict[tuple[Kind, str], str] = {}
        self._written: set[str] = set()
        self._busy = threading.local()
        torch = find_spec("torch")
        assert torch
        assert torch.origin
        # The version of torch stands for its thousands of files.
        self._unwatched = (scratch, f"{Path(torch.origin).parent}{os.sep}", *SYSTEM_FOLDERS)
        sys.addaudithook(self._on_event)
        sys.meta_path.insert(0, self)
        self._watch_variables()
        self._watch_existence()

    def readings(self) -> list[Reading]:
        for module in list(sys.modules.values()):  # A compiled module is loaded without an event.
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and is_users(file):
                self._note_path("content", file)
        return [(kind, name, found) for (kind, name), found in list(self._found.items())]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Finds nothing, but notes every place where a new file would change what this import gives."""
        if path is None:
            self._note("module", name)
            path = [folder for folder in sys.path if folder not in self._surroundings.path]
        for file in module_files(name.rpartition(".")[2], path):
            self._note_path("existence", file)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._on_open(arguments[0], arguments[2])
        elif event == "ctypes.dlopen":
            self._note_path("content", arguments[0])
        elif event in ("os.listdir", "os.scandir") and _is_asked_on_purpose():
            self._note_path("listing", arguments[0] or ".")
        elif event in UNSEEN_READS and is_users(caller := _caller()):
            self.why_uncached = f"{Path(caller).name} {UNSEEN_READS[event]}, and what comes of that cannot be watched"

    def _on_open(self, file: object, flags: int) -> None:
        if not (path := _absolute(file)):
            return
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._written.add(path)
        elif not flags & os.O_WRONLY:
            with suppress(ValueError):
                file = source_from_cache(path) if path.endswith(".pyc") else file
            self._note_path("content", file)

    def _watch_variables(self) -> None:
        note = self._note

        class Watched(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                note("variable", name.upper() if os.name == "nt" else name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                if is_users(_caller()):
                    note("all variables", "")
                return super().__iter__()  # type: ignore[no-any-return]

        os.environ.__class__ = Watched

    def _watch_existence(self) -> None:
        """Asking whether a file exists raises no audit event."""
        stat = os.stat

        @wraps(stat)
        def watched(path: Any, *arguments: Any, **options: Any) -> os.stat_result:
            if _is_asked_on_purpose():
                self._note_path("existence", path)
            return stat(path, *arguments, **options)

        for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if stat in abilities:
                abilities.add(watched)
        os.stat = watched

    def _note_path(self, kind: Kind, file: object) -> None:
        path = _absolute(file)
        if not path or path in self._written or (path + os.sep).startswith(self._unwatched) or is_pythons(path):
            return
        if kind == "content" or not is_installed(path):
            self._note(kind, path)
            if not os.path.isabs(file):  # type: ignore[arg-type]  # noqa: PTH117
                self._note("directory", "")

    def _note(self, kind: Kind, name: str) -> None:
        """Keeps what is there before the first read, since the process may go on to change it."""
        if (kind, name) in self._found or getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            self._found[kind, name] = self._reader.read(kind, name)
        finally:
            self._busy.now = False


def _absolute(file: object) -> str:
    """Empty for a descriptor."""
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""  # noqa: PTH100


def _caller() -> str:
    """The file of the code that asked, looking past the standard library but for the import system."""
    for frame, _ in walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if str(frame.f_globals.get("__name__")).startswith("importlib"):
            return ""
        if file != __file__ and not file.startswith("<") and not is_pythons(file):
            return file
    return ""


def _is_asked_on_purpose() -> bool:
    """The import system, and our own, look through folders whose other files are of no consequence."""
    caller = _caller()
    return bool(caller) and not is_ours(caller)
