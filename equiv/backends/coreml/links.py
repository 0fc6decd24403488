"""How the tensors of a signature map to a Core ML model's, whose names, types and ranks are more limited."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from equiv.records.tensors import Array, Port

METADATA_KEY = "equiv.links"
"""Where a converted model keeps its `Links`. A ready-made one has none."""


class Link(BaseModel, frozen=True):
    name: str
    feature: str
    """The name in the Core ML model."""
    dtype: str
    is_scalar: bool = False

    @classmethod
    def of(cls, port: Port, feature: str) -> Self:
        return cls(name=port.name, feature=feature, dtype=port.dtype, is_scalar=not port.shape)

    def restore(self, value: Array) -> Array:
        """A copy of a result in this rank and type, as far as that loses nothing: a wrong result must stay wrong."""
        if self.is_scalar and value.shape == (1,):
            value = value.reshape(())
        if value.dtype == self.dtype:
            return value.copy()
        with np.errstate(all="ignore"):
            cast = value.astype(self.dtype)
        return cast if np.array_equal(cast, value, equal_nan=True) else value.copy()


class Links(BaseModel, frozen=True):
    inputs: tuple[Link, ...]
    outputs: tuple[Link, ...]
