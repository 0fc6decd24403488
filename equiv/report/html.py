"""The report as one page that needs no other file.

Verdicts and messages are plain HTML. Tensors travel compressed, and a script draws them when their item is opened.
"""

import re
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from equiv.records.results import Result, Run
from equiv.report import overview, payload, terminal, wording
from equiv.report.history import changes
from equiv.report.overview import Matrix, group, urgency

if TYPE_CHECKING:
    from jinja2 import Template

MAX_BYTES = 4_900_000
_PAGE = Path(__file__).parent / "page"


class Detail(NamedTuple):
    points: int
    """The most points of a plot."""
    heat_maps: int
    """Shared among the failing items, which get at least one each."""
    characters: int
    """The longest message."""


DETAILS = (Detail(100, 500, 20_000), Detail(50, 500, 4_000), Detail(20, 100, 1_500), Detail(5, 0, 400))
"""The first that keeps the page within `MAX_BYTES` is used, or else the last."""


class Row(NamedTuple):
    schedule: str
    cells: list[Result | None]


def render(run: Run, baseline: Run | None = None) -> str:
    matrix = Matrix.of(run.results)
    items = sorted(run.results, key=lambda result: (urgency(result)[0], wording.item_id(result), result.platform))
    script = "\n".join(_asset(name) for name in ("charts.js", "tensors.js", "page.js"))
    context = {
        "run": run,
        "matrix": matrix,
        "cases": {case: list(_rows(cells)) for case, cells in matrix.rows.items()},
        "several_folders": len({case.rpartition("/")[0] for case in matrix.rows}) > 1,
        "items": items,
        "changes": None if baseline is None else changes(run, baseline),
        "style": Markup(_asset("style.css")),
        "script": Markup(script),
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
    }
    for detail in DETAILS:
        tensors = payload.pack(items, detail.points, detail.heat_maps)
        page = template().render(context, tensors=tensors, detail=detail, reduced=detail != DETAILS[0])
        if len(page.encode()) <= MAX_BYTES:
            break
    return page


def anchor(result: Result) -> str:
    """The same from run to run, so that a link to an item lasts."""
    slug = re.sub(r"[^a-z0-9]+", "-", f"{_stem(result.case)} {result.backend} {result.schedule}".lower())
    digest = sha256(ascii((result.case, result.backend, result.schedule, result.platform)).encode()).hexdigest()
    return f"{slug[:60].strip('-')}-{digest[:8]}"


def _stem(case: str) -> str:
    return re.sub(r"\.case\.ya?ml$", "", case.rpartition("/")[2])


def _rows(cells: list[list[Result]]) -> Iterator[Row]:
    schedules = group((result for cell in cells for result in cell), lambda result: result.schedule)
    for schedule in sorted(schedules, key=lambda name: not any(result.failed for result in schedules[name])):
        yield Row(schedule, [next((r for r in cell if r.schedule == schedule), None) for cell in cells])


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _printable(value: object) -> object:
    return wording.printable(value) if type(value) is str else value


@cache
def template() -> "Template":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(overview=overview, terminal=terminal, wording=wording, anchor=anchor, stem=_stem)
    return environment.get_template("index.html.jinja")
