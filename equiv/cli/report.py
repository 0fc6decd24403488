"""Merge results files into one report, and compare it with a baseline."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from equiv import report
from equiv.records.errors import EquivError
from equiv.records.results import Run
from equiv.report import history, store, terminal


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="+", type=Path, help="a results file, or a folder to search for results.json")
    add("--baseline", action="append", type=Path, metavar="RESULTS", help="the same for an earlier run (repeatable)")
    add("-o", "--output", type=Path, default=Path("reports"), metavar="DIR", help="where to write (default: reports)")
    add("--problem", action="append", default=[], metavar="TEXT", help="mark the run as failed for this reason")


def run(options: Namespace) -> None:
    merged = _read(options.results, options.output)
    merged = replace(merged, problems=(*merged.problems, *options.problem))
    baseline = _read(options.baseline, options.output) if options.baseline else None
    report.write(merged, options.output, baseline)
    print(terminal.summary(merged, baseline))
    print(f"Wrote {options.output / 'index.html'}, summary.md and results.json.")


def _read(paths: Iterable[Path], output: Path) -> Run:
    return history.merge([store.read(file) for path in paths for file in _files(path, output)])


def _files(path: Path, output: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = sorted(path.rglob("results.json"))
    if not found:
        raise EquivError(f"there is no results.json under {path}. Run pytest first, or name another folder.")
    # An earlier merge would bring back failures that have since been mended.
    return [file for file in found if file.parent.resolve() != output.resolve()] or found
