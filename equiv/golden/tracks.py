"""Named tensors over many steps, as flat arrays.

A track `T` is two arrays. `T/values` holds elements. `T/index` holds, for each step, -1 if the tensor is absent, and
otherwise its rank, its shape, a number of runs, and the start and length in `T/values` of each run.
"""

from array import array
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from equiv.records.tensors import Array

SHARED_ROW_BYTES = 512
ABSENT = -1


class TrackWriter:
    """Elements wait in a spool that all tracks share, since a stream need not fit in memory."""

    def __init__(self, spool: IO[bytes], dtype: np.dtype[np.generic]) -> None:
        self.dtype = dtype
        self.size = 0
        self.index = array("q")
        self._steps = 0
        self._spool = spool
        self._segments = array("q")
        self._recent_rows: dict[bytes, int] = {}

    def add(self, step: int, values: Array) -> None:
        self.pad(step)
        self._steps += 1
        start = self._spool.tell()
        runs = self._write(values)
        self._segments.extend((start, self._spool.tell() - start))
        self.index.extend((values.ndim, *values.shape, len(runs) // 2, *runs))

    def pad(self, steps: int) -> None:
        self.index.extend([ABSENT] * (steps - self._steps))
        self._steps = steps

    def _write(self, values: Array) -> list[int]:
        """Caches, queues and overlapping windows repeat the last step's rows, which are then stored only once."""
        runs: list[int] = []
        known: dict[bytes, int] = {}
        for row in _rows(values):
            content = row.tobytes()
            start = known.get(content, self._recent_rows.get(content))
            if start is None:
                start = self.size
                self._spool.write(content)
                self.size += row.size
            known[content] = start
            if runs and runs[-2] + runs[-1] == start:
                runs[-1] += row.size
            else:
                runs += start, row.size
        self._recent_rows = known
        return runs

    def content(self) -> Iterator[bytes]:
        for start, length in zip(self._segments[::2], self._segments[1::2], strict=True):
            self._spool.seek(start)
            yield self._spool.read(length)


def new_bytes(values: Array, before: Array | None) -> int:
    """What a track grows by, given what it held at the step before."""
    known = set() if before is None else {row.tobytes() for row in _rows(before)}
    return sum(map(len, {row.tobytes() for row in _rows(values)} - known))


def _rows(values: Array) -> Array:
    """The pieces that are stored once if they repeat."""
    is_wide = values.size and values.ndim and values.shape[-1] * values.itemsize >= SHARED_ROW_BYTES
    return values.reshape(-1, values.shape[-1]) if is_wide else values.reshape(1, values.size)


def read_track(index: Array, elements: Callable[[int, int], Array]) -> Iterator[Array | None]:
    numbers = map(int, index)
    for rank in numbers:
        if rank == ABSENT:
            yield None
            continue
        shape = [next(numbers) for _ in range(rank)]
        runs = [elements(next(numbers), next(numbers)) for _ in range(next(numbers))]
        yield (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(shape)
