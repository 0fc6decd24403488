"""The inside of a worker process: take a job, run it, answer."""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module, invalidate_caches
from typing import BinaryIO, TypeVar

import psutil

from equiv.isolation.failures import describe
from equiv.records.errors import Stage, StageError

T = TypeVar("T")

_replies: BinaryIO | None = None
_stage: Stage = "reference"
_callers_path: list[str] = []


def _send(*message: object) -> None:
    if _replies:
        _replies.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        _replies.flush()


def begin(stage: Stage, activity: str) -> None:
    """Name the stage that is to blame from here on. The time limit starts again."""
    global _stage
    _stage = stage
    _send("begin", stage, activity)


def counted(steps: Iterable[T], *, restart_clock: bool = False) -> Iterator[T]:
    """Show progress through a stream. With `restart_clock`, the time limit holds for each step, not for all."""
    shown = time.monotonic()
    for index, step in enumerate(steps):
        if time.monotonic() - shown > 0.25:
            shown = time.monotonic()
            _send("step", index, restart_clock)
        yield step


def kill_children(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _listen(requests: BinaryIO, jobs: "queue.SimpleQueue[tuple[object, ...]]") -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            jobs.put(pickle.load(requests))
    # The parent is gone, however it went, and nothing may outlive it.
    kill_children(psutil.Process())
    os._exit(0)


def _run(job: bytes, stage: Stage, directory: str, environment: dict[str, str], path: list[str]) -> None:
    global _stage
    _stage = stage
    try:
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        # What the case's own imports added stays, behind the caller's path.
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path and entry not in _callers_path)]
        _callers_path[:] = path
        invalidate_caches()
        _send("result", pickle.loads(job)())
    except StageError as error:
        _send("error", error)
    except BaseException as error:  # A model may even call sys.exit.
        _send("error", StageError(_stage, describe(error)))


def serve(preload: list[str]) -> None:
    global _replies
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    requests, _replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Whatever a model or a converter prints goes to the log.
    jobs: queue.SimpleQueue[tuple[object, ...]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    del sys.argv[1:]  # A model file may parse them.
    _callers_path[:] = sys.path
    gc.disable()  # Imports make many objects and no garbage; frozen, they are never scanned again.
    for module in preload:
        with suppress(Exception):  # The job that needs it will meet the same error, and report it.
            import_module(module)
    gc.freeze()
    gc.enable()
    _send("ready")
    while True:
        _run(*jobs.get())  # type: ignore[arg-type]
