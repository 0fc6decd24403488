"""Time and peak memory per process of the full-size Zipformer case. Run: python benchmarks/full_zipformer.py"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil
from tabulate import tabulate

ROOT = Path(__file__).parents[1]
CASE = "cases/large/zipformer.case.yaml"
GIB = 2**30
LIMIT = 4 * GIB
RUNS = {
    "write the golden": ["--equiv-backend=torch", "--equiv-update"],
    "onnxruntime": ["--equiv-backend=onnxruntime", "--equiv-require=onnxruntime"],
    "ncnn": ["--equiv-backend=ncnn", "--equiv-require=ncnn"],
}


def watch(root: psutil.Popen) -> tuple[float, list[int]]:
    """The CPU seconds of a process and its descendants, and the peak resident bytes of each, sampled until it ends."""
    peaks: dict[int, int] = {}
    cpu: dict[int, float] = {}
    while root.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for process in [root, *root.children(recursive=True)]:
                peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)
                times = process.cpu_times()
                cpu[process.pid] = times.user + times.system
        time.sleep(0.05)
    return sum(cpu.values()), sorted(peaks.values(), reverse=True)


def measure(flags: list[str], scratch: str) -> tuple[float, float, list[int]]:
    folders = [f"--equiv-golden={scratch}/golden", f"--equiv-report={scratch}/reports"]
    command = [sys.executable, "-m", "pytest", CASE, "--equiv-no-cache", *folders, *flags]
    with TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        cpu, peaks = watch(process)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, cpu, peaks


def main() -> None:
    with TemporaryDirectory() as scratch:
        figures = {name: measure(flags, scratch) for name, flags in RUNS.items()}
    rows = [
        (name, wall, cpu, ", ".join(f"{peak / GIB:.2f}" for peak in peaks[:3]))
        for name, (wall, cpu, peaks) in figures.items()
    ]
    print(tabulate(rows, ["run", "wall s", "CPU s", "largest processes, GiB"], floatfmt=".0f"))
    if any(peaks[0] >= LIMIT for _, _, peaks in figures.values()):
        sys.exit(f"A process reached the limit of {LIMIT // GIB} GiB.")


if __name__ == "__main__":
    main()
