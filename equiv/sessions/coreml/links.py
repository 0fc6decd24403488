"""How the tensors of a signature map to a Core ML model's, whose names, types and ranks are more limited."""

import json
from dataclasses import asdict, dataclass

import numpy as np

from equiv.records.tensors import Array, Port

METADATA_KEY = "equiv.links"
"""Where a converted model keeps its `Links`. A ready-made one has none."""


@dataclass(frozen=True)
class Link:
    name: str
    feature: str
    """The name in the Core ML model."""
    dtype: str
    is_scalar: bool = False

    @classmethod
    def of(cls, port: Port, feature: str) -> "Link":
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


@dataclass(frozen=True)
class Links:
    inputs: tuple[Link, ...]
    outputs: tuple[Link, ...]

    @classmethod
    def from_json(cls, text: str) -> "Links":
        sides = json.loads(text)
        return cls(*(tuple(Link(**link) for link in sides[side]) for side in ("inputs", "outputs")))

    def to_json(self) -> str:
        return json.dumps(asdict(self))
