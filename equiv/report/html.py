"""The report as one page that needs no other file."""

from html import escape

from equiv.records.results import Run
from equiv.report.terminal import summary


def render(run: Run, baseline: Run | None = None) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{escape(summary(run))}</pre>"
