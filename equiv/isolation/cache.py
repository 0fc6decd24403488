"""Converted models, kept between runs. Entries are copied in and out, so none changes or vanishes while in use."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

Facts = dict[str, Any]


@dataclass(frozen=True)
class Cache:
    directory: Path
    max_bytes: int = 4 * 2**30
    only_run: str | None = None
    """If set, only entries made under this same value count: a fresh conversion, shared by one run's processes."""

    def fetch(self, key: str, destination: Path, make: Callable[[], Facts]) -> Facts:
        """Fill `destination` from the cache, or by `make`, which returns facts about it that JSON can hold."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._lock(key):
            facts = self._restore(key, destination)
            if facts is not None:
                return facts
            shutil.rmtree(destination, ignore_errors=True)
            destination.mkdir()
            facts = make()
            try:
                self._store(key, destination, facts)
            except OSError:  # A full disk costs the next run some time, and this run nothing.
                self._remove(key)
        self._trim()
        return facts

    def _lock(self, key: str) -> FileLock:
        # Lock files cannot safely be deleted, so keys share a bounded number of them.
        return FileLock(self.directory / f"{key[:2]}.lock")

    def _manifest(self, key: str) -> Path:
        return self.directory / f"{key}.json"

    def _restore(self, key: str, destination: Path) -> Facts | None:
        with suppress(OSError, ValueError, KeyError, TypeError):  # Absent or damaged: convert again.
            manifest = json.loads(self._manifest(key).read_bytes())
            if self.only_run in (None, manifest["run"]):
                shutil.copytree(self.directory / key, destination, dirs_exist_ok=True)
                if _digest(destination, manifest["facts"]) == manifest["digest"]:
                    self._manifest(key).touch()
                    return dict(manifest["facts"])
        return None

    def _store(self, key: str, source: Path, facts: Facts) -> None:
        self._remove(key)
        if _size(source) <= self.max_bytes:
            shutil.copytree(source, self.directory / key)
            manifest = {"run": self.only_run, "facts": facts, "digest": _digest(source, facts)}
            self._manifest(key).write_text(json.dumps(manifest), encoding="utf-8")

    def _remove(self, key: str) -> None:
        self._manifest(key).unlink(missing_ok=True)
        shutil.rmtree(self.directory / key, ignore_errors=True)

    def _trim(self) -> None:
        """Drop the entries that do not fit: first any that are half written, then the least recently used."""
        entries = []
        for entry in self.directory.iterdir():
            with suppress(OSError):
                if entry.is_dir():
                    manifest = self._manifest(entry.name)
                    entries.append((manifest.stat().st_mtime_ns if manifest.exists() else 0, entry.name, _size(entry)))
        total = 0
        for _, key, size in sorted(entries, reverse=True):
            total += size
            if total > self.max_bytes:
                with suppress(Timeout), self._lock(key).acquire(blocking=False):
                    self._remove(key)


def _files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _size(directory: Path) -> int:
    return sum(path.stat().st_size for path in _files(directory))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(directory: Path, facts: Facts) -> str:
    files = {path.relative_to(directory).as_posix(): file_digest(path) for path in _files(directory)}
    return hashlib.sha256(json.dumps([files, facts]).encode()).hexdigest()
