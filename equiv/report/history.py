"""Several runs together: merged side by side, or one held against a baseline."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from equiv.records.results import Result, Run
from equiv.report.overview import cell_text, group, tolerance_used, urgency
from equiv.report.wording import item_id

Kind = Literal["Newly failing", "Nearer the limit", "No longer checked", "Fixed"]

# Rounding differs a little between machines, so a rise counts only if it is both of these.
LEAST_RISE = 0.05
LEAST_FACTOR = 1.25


class Change(NamedTuple):
    result: Result
    """The item as it is now or, if it is gone, as it was."""
    before: str
    after: str


def merge(runs: Sequence[Run]) -> Run:
    repeats = group((result for run in runs for result in run.results), _place)
    return Run(
        results=tuple(map(_most_telling, repeats.values())),
        partial=any(run.partial for run in runs),
        problems=tuple(dict.fromkeys(problem for run in runs for problem in run.problems)),
        unused_goldens=tuple(dict.fromkeys(path for run in runs for path in run.unused_goldens)),
    )


def changes(run: Run, baseline: Run) -> dict[Kind, list[Change]]:
    """An item is held against the same platform or, if the baseline lacks that, against its worst on any other."""
    found: dict[Kind, list[Change]] = {kind: [] for kind in get_args(Kind)}
    earlier, current = group(baseline.results, item_id), group(run.results, item_id)
    for now in run.results:
        candidates = earlier.get(item_id(now), [])
        candidates = [result for result in candidates if result.platform == now.platform] or candidates
        before = _most_telling(candidates) if candidates else None
        if kind := _kind(before, now):
            found[kind].append(Change(now, cell_text([before]) if before else "absent", cell_text([now])))
    gone = [_most_telling(results) for item, results in earlier.items() if item not in current]
    found["No longer checked"] += [Change(was, cell_text([was]), "absent") for was in gone if was.verdict != "skipped"]
    return {kind: listed for kind, listed in found.items() if listed}


def _place(result: Result) -> tuple[str, str]:
    return item_id(result), result.platform


def _most_telling(results: Iterable[Result]) -> Result:
    """A failure is never hidden by a pass, nor a result by a skip."""
    return min(results, key=lambda result: (result.verdict == "skipped", urgency(result)))


def _kind(before: Result | None, now: Result) -> Kind | None:
    if now.failed:
        return None if before and before.failed else "Newly failing"
    if before is None or before.verdict == "skipped":
        return None
    if not now.passed:
        return "No longer checked" if now.verdict != before.verdict else None
    if not before.passed:
        return "Fixed"
    old, new = tolerance_used(before) or 0, tolerance_used(now) or 0
    return "Nearer the limit" if new >= max(old + LEAST_RISE, old * LEAST_FACTOR) else None
