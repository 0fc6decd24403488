"""Time and peak memory of the full-size Zipformer case, with nothing cached."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from benchmarks import argument_parser
from benchmarks.measuring import usage

ROOT = Path(__file__).parents[1]
CASE, SMALLEST_CASE = "cases/large/zipformer.case.yaml", "cases/zipformer_joiner.case.yaml"
RUNS = {
    "write the golden": ["--equiv-backend=torch", "--equiv-update"],
    "onnxruntime": ["--equiv-backend=onnxruntime", "--equiv-require=onnxruntime"],
    "ncnn": ["--equiv-backend=ncnn", "--equiv-require=ncnn"],
}


def main():
    case = SMALLEST_CASE if argument_parser(__doc__).parse_args().smallest else CASE
    with TemporaryDirectory() as scratch:
        folders = [f"--equiv-golden={scratch}/golden", f"--equiv-report={scratch}/reports"]
        pytest = [sys.executable, "-m", "pytest", case, "--equiv-no-cache", *folders]
        rows = [(name, *usage(*pytest, *flags, cwd=ROOT)) for name, flags in RUNS.items()]
    print(tabulate(rows, ("run", "seconds", "CPU seconds", "largest process, MB"), "github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
