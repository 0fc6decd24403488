"""The tensors of a run, packed small for the page's script.

Plotted numbers become levels: whole steps on a logarithmic scale, which page/charts.js turns back.
"""

import gzip
import json
import math
from base64 import b64encode
from collections.abc import Sequence

from equiv.records.results import HeatMap, Result, Series, TensorResult
from equiv.report.wording import TIMES, budgets, element_cells, multiple, number, one_line, relative, share_over

LEVELS_PER_DECADE = 24
ZERO, INFINITE = -9999, 9999


def pack(items: Sequence[Result], points: int, heat_maps: int) -> str:
    """Gzipped JSON in base 64: a list of tensors for each item."""
    failing_items = sum(any(tensor.heat_map for tensor in item.tensors) for item in items)
    each = max(1, heat_maps // max(1, failing_items))
    data = json.dumps([_tensors(item, points, each) for item in items], separators=(",", ":"))
    return b64encode(gzip.compress(data.encode(), compresslevel=5, mtime=0)).decode()


def _tensors(item: Result, points: int, heat_maps: int) -> list[dict[str, object]]:
    """`rank` orders them by interest: failures from the earliest, then the rest from the nearest to its limit."""
    ranked = sorted(item.tensors, key=lambda t: (t.passed, t.first_bad_step or 0, -_level(t.tolerance_used)))
    ranks = {id(tensor): rank for rank, tensor in enumerate(ranked)}
    return [_tensor(t, points, ranks[id(t)] < heat_maps) | {"rank": ranks[id(t)]} for t in item.tensors]


def _tensor(tensor: TensorResult, points: int, in_full: bool) -> dict[str, object]:
    return {
        "name": one_line(tensor.name),
        "role": tensor.role,
        "passed": tensor.passed,
        "firstBad": tensor.first_bad_step,
        "maxError": number(tensor.max_abs_error),
        "used": multiple(tensor.tolerance_used, TIMES),
        "snr": "" if tensor.snr is None else f"{tensor.snr:.1f} dB",
        "resolution": "" if tensor.resolution is None else relative(tensor.resolution),
        "rule": one_line(tensor.rule),
        "problem": one_line(tensor.problem or tensor.unjudged),
        "over": share_over(tensor).strip("-"),
        "budgets": budgets(tensor),
        "worst": [element_cells(element) for element in tensor.worst[: 10 if in_full else 1]],
        "series": _series(tensor.series, points) if tensor.series and tensor.series.errors else None,
        "heat": _heat(tensor.heat_map) if tensor.heat_map and in_full else None,
    }


def _series(series: Series, points: int) -> dict[str, object]:
    levels = list(map(_levels, series.errors, series.limits))
    width = max(1, math.ceil(len(levels) / points))
    if width > 1:
        spans = (levels[start : start + width] for start in range(0, len(levels), width))
        levels = [max(span, key=lambda pair: (pair[0] != ZERO, pair[0] - pair[1])) for span in spans]
    return {
        "isBudget": series.is_budget,
        "stride": max(1, series.stride) * width,
        "errors": [error for error, _ in levels],
        "limits": [limit for _, limit in levels],
    }


def _heat(heat_map: HeatMap) -> dict[str, object]:
    cells = [[_levels(ratio, 1.0)[0] for ratio in row] for row in heat_map.cells]
    return {"step": heat_map.step, "shape": heat_map.shape, "cells": cells}


def _levels(error: float, limit: float) -> tuple[int, int]:
    """Rounding never takes an error to the other side of its limit."""
    error_level, limit_level = _level(error), _level(limit)
    return error_level if error <= limit else max(error_level, limit_level + 1), limit_level


def _level(value: float) -> int:
    if 0 < value < math.inf:
        return round(math.log10(value) * LEVELS_PER_DECADE)
    return ZERO if value <= 0 else INFINITE
