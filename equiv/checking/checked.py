"""An item's result on its way through the checker."""

from dataclasses import dataclass, replace
from typing import Any, Self

from equiv.checking import verdicts
from equiv.compare import ComparisonResult
from equiv.records.errors import EquivError
from equiv.records.results import Result
from equiv.stream.recording import RecordedSchedule


@dataclass(frozen=True)
class Checked:
    """A result before any diagnosis or xfail."""

    result: Result
    cause: ComparisonResult | EquivError | None = None
    """What its verdict came from."""
    stream: RecordedSchedule | None = None
    """On which that shows."""
    is_quantization_loss: bool = False

    @classmethod
    def stopped(cls, result: Result, error: EquivError, stream: RecordedSchedule | None = None) -> Self:
        return cls(verdicts.stopped(result, error), error, stream)

    def having(self, **fields: Any) -> Self:
        """With these fields of its result changed."""
        return replace(self, result=replace(self.result, **fields))

    def warning(self, *warnings: str) -> Self:
        return self.having(warnings=(*self.result.warnings, *warnings))
