"""What calibration costs, in runs of the reference and beside an older version.

python -m benchmarks.verdicts.cost [--against CHECKOUT]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import process_time
from timeit import repeat

from tabulate import tabulate

from benchmarks import argument_parser

HERE = Path(__file__).parents[2]
PRECISIONS = ("float32", "float16")
MOST_STEPS = 30


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--trained", action="store_true", help="also download and run Whisper-tiny and distilgpt2")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
        return
    if options.against and not (options.against / "equiv").is_dir():
        parser.error(f"{options.against} has no folder `equiv`")
    from benchmarks.verdicts.halves import REPORTING

    names = [subject.name for subject in REPORTING if options.trained or not subject.is_trained]
    if options.smallest:
        names = names[:1]
    print(table(measure(names, [HERE, *filter(None, [options.against])])))


def measure(names, checkouts):
    """For each subject and checkout, the seconds of a run and of each calibration. The checkouts take turns."""
    with tempfile.TemporaryDirectory() as scratch:
        servers = [start(checkout, Path(scratch, str(number))) for number, checkout in enumerate(checkouts)]
        try:
            return {name: [ask(server, name) for server in servers] for name in names}
        finally:
            for server in servers:
                server.communicate()


def start(checkout, folder):
    """A process with that checkout's `equiv`, and this one's subjects."""
    folder.mkdir()
    (folder / "equiv").symlink_to(checkout.resolve() / "equiv")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(HERE)])}
    command = [sys.executable, "-P", "-m", "benchmarks.verdicts.cost", "--serve"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(server, name):
    print(name, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def serve():
    import torch

    import equiv.reference

    if not hasattr(equiv.reference, "TorchReference"):  # Its name in the first release.
        equiv.reference.TorchReference = equiv.reference.Reference
    from benchmarks.verdicts.halves import REPORTING
    from benchmarks.verdicts.running import Bench

    torch.set_num_threads(1)
    subjects = {subject.name: subject for subject in REPORTING}
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch:
            subject = subjects[line.strip()]
            schedule = subject.schedule | {"steps": min(subject.schedule["steps"], MOST_STEPS)}
            bench = Bench(replace(subject, schedule=schedule).case(0), Path(scratch))
            print(json.dumps(seconds(bench)), flush=True)


def seconds(bench):
    """Processor time. Calibration includes building the model."""

    def least(work):
        return min(repeat(work, timer=process_time, repeat=3, number=1))

    calibrations = {precision: least(lambda p=precision: bench.floors(p)) for precision in PRECISIONS}
    return {"run": least(lambda: bench.results(bench.reference))} | calibrations


def table(measured):
    def figures(now, then=None):
        runs = [now[precision] / now["run"] for precision in PRECISIONS]
        return runs + [now[precision] / then[precision] for precision in PRECISIONS if then]

    rows = {name: figures(*versions) for name, versions in measured.items()}
    columns = list(zip(*rows.values(), strict=True))
    rows |= {summary.__name__: list(map(summary, columns)) for summary in (median, max)}
    by_version = zip(*measured.values(), strict=True)
    totals = [{key: sum(times[key] for times in version) for key in version[0]} for version in by_version]
    rows["all together"] = figures(*totals)
    headers = ["", *(f"{p}, runs" for p in PRECISIONS), *(f"{p}, times the other" for p in PRECISIONS)]
    return tabulate([(name, *row) for name, row in rows.items()], headers[: 1 + len(columns)], "github", floatfmt=".2f")


if __name__ == "__main__":
    main()
