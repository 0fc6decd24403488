"""The page's matrix: a row for each case and schedule, and one column for each backend, whatever its platforms."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equiv.records.results import Result
from equiv.report.names import anchor
from equiv.report.overview import group, urgency


class Backend(NamedTuple):
    name: str
    platforms: list[str]
    devices: list[str]
    """Empty unless every item ran on one, as they head the whole column."""


class Row(NamedTuple):
    schedule: str
    cells: list[list[list[Result]]]
    """Under each backend, a stack of platforms for each verdict. The worst comes first, of stacks and in each."""


@dataclass(frozen=True)
class Grid:
    backends: list[Backend]
    cases: dict[str, list[Row]]

    @classmethod
    def of(cls, results: Sequence[Result], new: Collection[str]) -> "Grid":
        """`new` has the anchors of the failures that the baseline lacks."""

        def pressing(members: Sequence[Result]) -> tuple[bool, bool]:
            is_new = any(anchor(result) in new for result in members)
            return not is_new, not any(result.failed for result in members)

        def stacks(cell: Sequence[Result]) -> list[list[Result]]:
            ordered = sorted(cell, key=lambda result: (urgency(result), result.platform))
            return list(group(ordered, lambda result: (result.verdict, anchor(result) in new)).values())

        # A wide matrix scrolls, so the backends that fail come right after the reference.
        columns = group(results, lambda result: result.backend)
        names = sorted(columns, key=lambda name: (name != "torch", pressing(columns[name]), name))
        cases = {}
        for members in sorted(group(results, lambda r: r.case).values(), key=lambda rs: (pressing(rs), rs[0].case)):
            rows = []
            for row in sorted(group(members, lambda result: result.schedule).values(), key=pressing):
                cells = group(row, lambda result: result.backend)
                rows.append(Row(row[0].schedule, [stacks(cells.get(name, [])) for name in names]))
            cases[members[0].case] = rows
        return cls([_backend(name, columns[name]) for name in names], cases)


def _backend(name: str, results: Sequence[Result]) -> Backend:
    platforms = {result.platform for result in results}
    devices = {result.device for result in results}
    return Backend(name, sorted(platforms), sorted(devices) if all(devices) else [])
