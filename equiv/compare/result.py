"""What comes of a comparison, and the one place that says whether it passed."""

from dataclasses import dataclass
from typing import Literal

from equiv.compare.comparison import Comparison
from equiv.records.results import TensorResult


@dataclass(frozen=True)
class ComparisonResult:
    tensors: tuple[TensorResult, ...] = ()
    warnings: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()
    """Why some tensors had no usable tolerance."""
    remarks: tuple[str, ...] = ()
    """What the reader of a mismatch should know."""
    unpaired: frozenset[str] = frozenset()
    """The tensors that only one side has."""

    @classmethod
    def of(cls, comparison: Comparison, *remarks: str) -> "ComparisonResult":
        return cls(comparison.tensors(), comparison.warnings(), comparison.unjudged(), remarks)

    @property
    def failing(self) -> list[TensorResult]:
        return [tensor for tensor in self.tensors if not tensor.passed]

    @property
    def verdict(self) -> Literal["pass", "mismatch", "unjudged"]:
        return "mismatch" if self.failing else "unjudged" if self.unjudged else "pass"

    @property
    def tolerance_used(self) -> float:
        return max((tensor.tolerance_used for tensor in self.tensors), default=0)

    def __add__(self, other: "ComparisonResult") -> "ComparisonResult":
        return ComparisonResult(
            self.tensors + other.tensors,
            tuple(dict.fromkeys(self.warnings + other.warnings)),
            tuple(dict.fromkeys(self.unjudged + other.unjudged)),
            self.remarks + other.remarks,
            self.unpaired | other.unpaired,
        )
