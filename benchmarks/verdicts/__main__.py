"""Judge correct conversions and seeded faults by the calibrated tolerance and by constant ones."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.verdicts import tables
from benchmarks.verdicts.running import Bench
from benchmarks.verdicts.subjects import HALVES
from benchmarks.verdicts.trials import correct_trials, fault_trials


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="reporting")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", default="", help="run the subjects whose name contains this")
    parser.add_argument("--cost", action="store_true", help="time calibration instead")
    options = parser.parse_args()
    subjects = [subject for subject in HALVES[options.half] if options.only in subject.name]
    if not subjects:
        parser.error(f"no subject of the {options.half} half has '{options.only}' in its name")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        print(costs(subjects, Path(scratch)) if options.cost else verdicts(subjects, options.seeds, Path(scratch)))


def verdicts(subjects, seeds, scratch):
    correct, faulty = [], []
    for subject in subjects:
        print(subject.name, file=sys.stderr)
        for seed in seeds:
            bench = Bench(subject.case(seed), scratch)
            for precision in subject.precisions:
                floors = bench.floors(precision)
                correct += correct_trials(subject, bench, floors, precision)
                faulty += fault_trials(subject, bench, floors, precision)
    return tables.verdicts(correct, faulty)


def costs(subjects, scratch):
    benches = ((subject, Bench(subject.case(0), scratch)) for subject in subjects)
    return tables.costs({subject.name: [bench.cost(p) for p in ("float32", "float16")] for subject, bench in benches})


if __name__ == "__main__":
    main()
