"""Results as people read them: on a terminal, on a page and on a pull request."""

from pathlib import Path

from equiv.records.results import Run
from equiv.report import html, markdown, store


def write(run: Run, directory: Path, baseline: Run | None = None) -> None:
    """Write `results.json`, then `index.html` and `summary.md` from what it holds."""
    results = directory / "results.json"
    store.save(run, results)
    saved = store.read(results)
    store.replace_file(directory / "index.html", html.render(saved, baseline))
    store.replace_file(directory / "summary.md", markdown.render(saved, baseline))
