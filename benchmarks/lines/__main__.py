"""Whether a diagnosis names the line of a real converter fault, whether its script shows it, and how long it takes."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import argument_parser
from benchmarks.lines.subjects import FAULTS, SETTINGS
from benchmarks.lines.timing import timed_check
from equiv import workers

LEAST_SHARE, GREATEST_COST = 0.9, 3


@dataclass(frozen=True)
class Score:
    is_caught: bool
    is_right: bool = False
    is_misled: bool = False
    """Another line was named, and called confirmed."""
    is_shown: bool = False
    cost: float = 0.0


def score(fault, setting, folder):
    case, backend, schedule = fault.case(setting)
    result, check_seconds, seconds = timed_check(case, backend, schedule, reproducers=folder)
    found = result.diagnosis
    if result.verdict != "mismatch":
        print(f"{setting:10} {fault.name:20} {result.verdict} {result.message}", flush=True)
        return Score(is_caught=False)
    is_in_place = setting == "alone" or "faults.py:" in (found.source or "")
    is_right = is_in_place and fault.text in (found.code or "")
    is_shown = bool(found.script) and shows_fault(case.root / found.script)
    verdicts = "right" if is_right else "WRONG", "confirmed" if found.confirmed else "hedged", f"script: {is_shown}"
    print(f"{setting:10} {fault.name:20}", *verdicts, f"{seconds:.1f} s / {check_seconds:.1f} s", found.code, sep="  ")
    if not (is_right and is_shown and found.confirmed):
        print(*(f"    {note}" for note in found.notes), sep="\n")
    sys.stdout.flush()
    return Score(True, is_right, found.confirmed and not is_right, is_shown, seconds / check_seconds)


def shows_fault(script):
    """In another folder, and in a Python that cannot import `equiv`."""
    code = "import runpy, sys; sys.modules['equiv'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, "-c", code, script], cwd=folder, capture_output=True, text=True)
    return done.returncode == 1 and "PyTorch" in done.stdout


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--setting", nargs="+", choices=SETTINGS, default=SETTINGS, help="`alone` is tests/corpus")
    parser.add_argument("--only", nargs="+", choices=[fault.name for fault in FAULTS], metavar="FAULT")
    parser.add_argument("--cold", action="store_true", help="give each check new workers, as when one item is run")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if not options.only or fault.name in options.only]
    settings = options.setting
    if options.smallest:
        faults, settings = faults[:1], settings[-1:]
    is_met = True
    for setting in settings:
        scores = []
        for fault in faults:
            if options.cold:
                workers.stop_all()
            with tempfile.TemporaryDirectory() as folder:
                scores.append(score(fault, setting, Path(folder)))
        is_met &= report(setting, scores)
    return is_met or options.smallest


def report(setting, scores):
    caught, right, misled, shown = (
        sum(getattr(one, name) for one in scores) for name in ("is_caught", "is_right", "is_misled", "is_shown")
    )
    cost = median([one.cost for one in scores if one.is_caught] or [0])
    print(
        f"{setting}: {len(scores)} faults, {caught} mismatches, {right} lines right, {misled} wrong without a hedge, "
        f"{shown} scripts show the fault; the median diagnosis takes {cost:.1f} times its check",
        flush=True,
    )
    return min(right, shown) >= LEAST_SHARE * len(scores) and not misled and cost <= GREATEST_COST


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
