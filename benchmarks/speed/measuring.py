"""Timing commands and functions."""

import statistics
import subprocess
import time
from contextlib import suppress

import psutil


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(rounds, *works):
    """The works take turns, so that a drift in the machine's speed falls on all alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def command(*words, cwd, allowed=(0,), env=None):
    def run():
        done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
        if done.returncode not in allowed:
            raise SystemExit(f"{' '.join(map(str, words))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")

    return run


def time_and_memory(*words, cwd):
    """Seconds, and the sum of each process's peak resident MB, sampled 20 times a second."""
    started, peaks = time.perf_counter(), {}
    root = psutil.Popen(words, cwd=cwd, stdout=subprocess.DEVNULL)
    while root.poll() is None:
        with suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                # Until it has started its own program, a child shows its parent's memory.
                if time.time() - process.create_time() > 0.1:
                    peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)
        time.sleep(0.05)
    if root.returncode:
        raise SystemExit(f"{' '.join(map(str, words))} failed")
    return time.perf_counter() - started, sum(peaks.values()) / 1e6
