"""The contents of a tape's values, in scratch files that any worker can read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from equiv.records.tensors import Array, Arrays


@dataclass(frozen=True)
class Values:
    folder: Path
    fallback: "Values | None" = None
    """Where to look for those that the folder lacks."""

    @classmethod
    def of(cls, arrays: Arrays, folder: Path, fallback: "Values | None" = None) -> "Values":
        values = cls(folder, fallback)
        for name, array in arrays.items():
            values[name] = array
        return values

    def __setitem__(self, name: str, array: Array) -> None:
        self.folder.mkdir(exist_ok=True)
        np.save(self._path(name), array)

    def __getitem__(self, name: str) -> Array:
        if self.fallback and not self._path(name).exists():
            return self.fallback[name]
        array: Array = np.load(self._path(name))
        return array

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists() or (self.fallback is not None and name in self.fallback)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npy"
