"""The parts of a case that a golden depends on. A key at its default is left out, so new keys outdate nothing."""

import ast
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from equiv.case import Case, Schedule, Tensor
from equiv.case.fields import Symbol
from equiv.isolation.cache import file_digest


def fingerprint(case: Case, schedule: Schedule) -> dict[str, str]:
    sizes = case.sizes | schedule.sizes
    parts = {
        "inputs": [{name: _tensor(t, sizes) for name, t in case.inputs_for(schedule).items()}, case.constants],
        "initial state": {name: _tensor(tensor, sizes) for name, tensor in case.state_tensors.items()},
        "schedule": schedule.model_dump(exclude_defaults=True, exclude={"inputs", "sizes"}),
        "seed": case.seed,
        "precisions": case.precisions,
        "host": _host_code(case.host) if isinstance(case.host, Symbol) else bool(case.host),
    }
    return {part: _digest(json.dumps(value, sort_keys=True, default=str).encode()) for part, value in parts.items()}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _tensor(tensor: Tensor, sizes: Mapping[str, int]) -> dict[str, Any]:
    fields = tensor.model_dump(exclude_defaults=True, exclude={"file", "values", "shape"})
    fields["shape"] = [sizes.get(size, size) if isinstance(size, str) else size for size in tensor.shape or ()]
    if tensor.file:
        fields["file"] = file_digest(tensor.file)
    if tensor.values is not None:
        values = np.asarray(tensor.values, np.float64)
        fields["values"] = values.shape, _digest(values.tobytes())
    return fields


def _host_code(host: Symbol) -> list[str]:
    """The host's decisions are replayed, not made again, so an edit to it must outdate them.

    This takes the function and whatever it names in its own file, and nothing else: the model may share that file.
    """
    if not isinstance(host.source, Path):
        return [str(host)]
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(host.source.read_bytes(), host.source).body:
        names = (
            [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else _names(statement, ast.Store)
        )
        for name in names:
            definitions.setdefault(name, []).append(statement)
    code, pending = [], [host.name.partition(".")[0]]
    while pending:
        for statement in definitions.pop(pending.pop(), ()):
            code += _tokens(statement)
            pending += _names(statement, ast.Load)
    return code


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> list[str]:
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]


def _tokens(node: object) -> list[str]:
    """Unlike `ast.dump`, the same in every Python version, and blind to docstrings."""
    if isinstance(node, list):
        return ["[", *(token for item in node for token in _tokens(item)), "]"]
    if not isinstance(node, ast.AST):
        return [repr(node)]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return []
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *(token for name, value in fields for token in (name, *_tokens(value)))]
