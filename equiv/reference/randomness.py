"""Noticing that a model's results depend on random numbers, and finding the line that draws them."""

import linecache
import random
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from equiv.case import relative_name
from equiv.reference.building import seed_everything
from equiv.reference.runner import TorchReference
from equiv.stream.recording import Recording
from equiv.usercode.origins import is_ours, is_pythons
from equiv.workers import counted

LIBRARIES = tuple(str(Path(module.__file__ or "").with_name("_"))[:-1] for module in (torch, np))


def random_results(reference: TorchReference, recording: Recording) -> tuple[set[str], str]:
    """The results that change with the seed, and where the first random number is drawn."""

    def run_with(seed: int) -> Any:
        reference.reset()
        seed_everything(seed)
        for arguments in counted(recording.calls()):
            before = _generators()
            yield arguments, reference(arguments), _generators() != before

    drawing = next((arguments for arguments, _, has_drawn in run_with(0) if has_drawn), None)
    if drawing is None:
        return set(), ""
    first, second = (
        [{n: hash(v.tobytes()) for n, v in results.items()} for _, results, _ in run_with(seed)] for seed in (0, 1)
    )
    changed = {name for one, other in zip(first, second, strict=True) for name in one if one[name] != other.get(name)}
    reference.reset()
    return changed, _drawing_line(lambda: reference(drawing), reference.case.root)


def _generators() -> object:
    _, key, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), np.asarray(key).tobytes(), position, random.getstate()


def _drawing_line(step: Callable[[], object], root: Path) -> str:
    """The line of the model's own code during which a generator first moves."""
    before = _generators()
    running: list[tuple[str, int]] = []
    found: list[tuple[str, int]] = []

    def trace(frame: FrameType, event: str, _: object) -> Any:
        file = frame.f_code.co_filename
        if found or is_ours(file) or is_pythons(file) or file.startswith((*LIBRARIES, "<")):
            return None
        if running and _generators() != before:
            found.append(running[-1])
        elif event == "call":
            running.append((file, frame.f_lineno))
        elif event == "return":
            running.pop()
        else:
            running[-1] = file, frame.f_lineno
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(earlier)
    if not found:
        return "in code that Python cannot follow, such as TorchScript"
    file, number = found[0]
    return f"at {relative_name(Path(file), root)}:{number}, in `{linecache.getline(file, number).strip()[:200]}`"
