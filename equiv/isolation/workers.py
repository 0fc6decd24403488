"""Long-lived worker processes with a time limit.

A process pool will not do: a worker must not be forked from, or import, the caller's main module; it reports its
stage as it goes; its output is kept for a crash report; and a converter that it started must die with it.
"""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, TypeVar

import cloudpickle
import psutil

from equiv.isolation.child import kill_children
from equiv.isolation.failures import without_colour
from equiv.records.errors import Stage, StageError

T = TypeVar("T")
Progress = Callable[[str], None]

START_SECONDS = 600
TAIL_BYTES = 2000
BOOT = "import sys; sys.path[:] = sys.argv[2:]; from equiv.isolation.child import serve; serve(sys.argv[1].split(','))"

_workers: dict[str | None, "Worker"] = {}


def _environment() -> dict[str, str]:
    # One thread keeps results the same in serial and parallel runs, and parallel runs from fighting over cores.
    defaults = {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1", "PYTHONIOENCODING": "utf-8:replace"}
    return defaults | dict(os.environ)


def ending(code: int) -> str:
    """How a process ended, from its exit code."""
    if code >= 0:
        return f"exited with code {code if code < 256 else hex(code)}"
    hint = "; the system does this when memory runs out" if code == -9 else ""
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)}{hint})"


class Worker:
    def __init__(self, preload: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", BOOT, ",".join(preload), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_environment(),
        )
        self._ready = False
        self._replies: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _listen(self, replies: IO[bytes]) -> None:
        with replies, suppress(Exception):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(("closed",))

    def call(self, job: Callable[[], T], stage: Stage, timeout: float, progress: Progress) -> T:
        """Run the job there, seeing this process's folder, environment and import path. Failures are `StageError`s."""
        request = cloudpickle.dumps(job), stage, os.getcwd(), _environment(), sys.path  # noqa: PTH109
        self._log.seek(0)
        self._log.truncate()
        assert self._process.stdin
        try:
            with suppress(OSError):  # If it has died, the reply says how.
                self._process.stdin.write(pickle.dumps(request))
                self._process.stdin.flush()
            kind, value = self._wait(stage, timeout, progress)
        except BaseException:
            self.stop()
            raise
        if kind == "error":
            raise value
        return value  # type: ignore[no-any-return]

    def _wait(self, stage: Stage, timeout: float, progress: Progress) -> tuple[Any, ...]:
        started, activity = time.monotonic(), "starting"
        while True:
            try:
                reply = self._replies.get(timeout=0.25)  # Short waits let Ctrl-C through on Windows.
            except queue.Empty:
                reply = ("silent",) if self.alive else ("closed",)
            match reply:
                case ("ready",):
                    self._ready, started = True, time.monotonic()
                case ("begin", stage, activity):
                    started = time.monotonic()
                    progress(activity)
                case ("step", step, restart_clock):
                    started = time.monotonic() if restart_clock else started
                    progress(f"{activity}, step {step}")
                case ("silent",):
                    progress(f"{activity}, {time.monotonic() - started:.0f} s")
                case ("closed",):
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(5)
                    how = ending(self._process.returncode or 0)
                    raise StageError(stage, f"the worker crashed while {activity}: it {how}{self.output()}")
                case _:
                    return reply
            if time.monotonic() - started > (timeout if self._ready else START_SECONDS):
                problem = f"timed out after {timeout:g} s while {activity}; if it is only slow, raise --equiv-timeout"
                raise StageError(stage, problem + self.output())

    def output(self) -> str:
        """The end of what the last job printed, as the end of a message."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - TAIL_BYTES))
        tail = without_colour(self._log.read().decode(errors="replace")).strip()
        return f"\nThe end of its output:\n{tail}" if tail else ""

    def stop(self) -> None:
        if self.alive:
            kill_children(psutil.Process(self._process.pid))
            self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        self._log.close()


def reference_worker() -> Worker:
    """The one that holds the PyTorch model, and converts it."""
    return _worker(None, ("equiv.reference", "equiv.trial"))


def runtime_worker(backend: str, preload: Sequence[str] = ()) -> Worker:
    """Each runtime has its own, so that one which corrupts memory cannot reach the reference or another."""
    return _worker(backend, ("equiv.trial", *preload))


def _worker(backend: str | None, preload: Sequence[str]) -> Worker:
    if backend not in _workers or not _workers[backend].alive:
        retire(backend)
        _workers[backend] = Worker(preload)
    return _workers[backend]


def retire(backend: str | None) -> None:
    if backend in _workers:
        _workers.pop(backend).stop()


@atexit.register
def retire_all() -> None:
    for backend in list(_workers):
        retire(backend)
