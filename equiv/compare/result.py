"""What comes of a comparison, and the one place that says whether it passed."""

from dataclasses import dataclass

from equiv.compare.comparison import Comparison
from equiv.records.results import Status, TensorResult


@dataclass(frozen=True)
class ComparisonResult:
    tensors: tuple[TensorResult, ...] = ()
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    """What the reader of a mismatch should know."""
    unpaired: frozenset[str] = frozenset()
    """The tensors that only one side has."""

    @classmethod
    def of(cls, comparison: Comparison, *remarks: str) -> "ComparisonResult":
        return cls(comparison.tensors(), comparison.warnings(), remarks)

    @property
    def failing(self) -> list[TensorResult]:
        return [tensor for tensor in self.tensors if tensor.status == "mismatch"]

    @property
    def unjudged(self) -> tuple[str, ...]:
        """Why some tensors could not be judged."""
        return tuple(dict.fromkeys(tensor.unjudged for tensor in self.tensors if tensor.unjudged))

    @property
    def verdict(self) -> Status:
        """The gravest status of any tensor."""
        statuses = {tensor.status for tensor in self.tensors}
        if "mismatch" in statuses:
            return "mismatch"
        return "unjudged" if "unjudged" in statuses else "pass"

    @property
    def tolerance_used(self) -> float:
        return max((tensor.tolerance_used for tensor in self.tensors), default=0)

    def __add__(self, other: "ComparisonResult") -> "ComparisonResult":
        return ComparisonResult(
            self.tensors + other.tensors,
            tuple(dict.fromkeys(self.warnings + other.warnings)),
            self.remarks + other.remarks,
            self.unpaired | other.unpaired,
        )
