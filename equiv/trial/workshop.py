"""What a worker keeps between the jobs of one case."""

import gc
import pickle
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

from equiv.case import Case
from equiv.isolation import imports
from equiv.isolation.child import begin

if TYPE_CHECKING:
    from equiv.reference import Reference

T = TypeVar("T")


class Workshop:
    def __init__(self, case: Case, scratch: Path) -> None:
        self.case = case
        self.scratch = scratch
        self._kept: dict[str, tuple[object, Any]] = {}

    @cached_property
    def reference(self) -> "Reference":
        from equiv.reference import Reference

        begin("reference", "building the model")
        return Reference(self.case)

    def new_path(self) -> Path:
        return self.scratch / uuid4().hex

    def keep(self, slot: str, key: object, make: Callable[[], T]) -> T:
        """What `make` gave last time, if the key is the same. A slot holds one thing, as models are large."""
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept.pop(slot, None)
            self._kept[slot] = key, make()
        return self._kept[slot][1]  # type: ignore[no-any-return]


_current: Workshop | None = None


def work(scratch: Path, pickled_case: bytes, pickled_job: bytes) -> Any:
    """Both arrive pickled, as unpickling may import the user's modules, and the last case's have to go first."""
    global _current
    if _current is None or _current.scratch != scratch:
        if _current is not None:
            _current = None
            _clean_up()
        _current = Workshop(pickle.loads(pickled_case), scratch)
    return pickle.loads(pickled_job)(_current)


def _clean_up() -> None:
    imports.forget()
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.set_grad_enabled(True)
