"""What an item adds to pytest's JUnit XML."""

from equiv.records.results import Result
from equiv.report.overview import tolerance_used
from equiv.report.wording import one_line


def properties(result: Result) -> list[tuple[str, object]]:
    """For `item.user_properties`. Whatever does not apply is left out."""
    failing = [tensor for tensor in result.tensors if not tensor.passed]
    values = {
        "backend": result.backend,
        "schedule": result.schedule,
        "verdict": result.verdict,
        "stage": result.stage,
        "runtime": result.runtime,
        "precision": result.precision,
        "computed_in": result.computed_in,
        "provider": result.provider,
        "device": result.device,
        "platform": result.platform,
        "tolerance_used": tolerance_used(result),
        "failing_tensors": ", ".join(tensor.name for tensor in failing),
        "first_bad_step": min((t.first_bad_step for t in failing if t.first_bad_step is not None), default=None),
        "cause": result.diagnosis and result.diagnosis.cause,
        "module": result.diagnosis and result.diagnosis.module,
    }
    return [(name, one_line(str(value))) for name, value in values.items() if value not in (None, "")]
