"""How a comparison, an error or an `xfail` becomes an item's verdict and its message."""

from dataclasses import replace

from equiv.case import EXPLORE, XFail
from equiv.compare import ComparisonResult
from equiv.records.errors import CaseError, DeviceError, EquivError, StageError
from equiv.records.results import Result


def stopped(result: Result, error: EquivError) -> Result:
    stage = error.stage if isinstance(error, StageError) else "reference"
    return replace(result, verdict="error", stage=stage, message=str(error))


def judged(result: Result, outcome: ComparisonResult, against: str) -> Result:
    result = replace(result, tensors=outcome.tensors, warnings=result.warnings + outcome.warnings)
    match outcome.verdict:
        case "pass":
            return replace(result, verdict="pass")
        case "unjudged":
            return replace(result, verdict="error", stage="reference", message="\n".join(outcome.unjudged))
        case "mismatch":
            message = "\n".join([_headline(outcome, against), *outcome.remarks])
            return replace(result, verdict="mismatch", stage="compare", message=message)


def _headline(outcome: ComparisonResult, against: str) -> str:
    failing = outcome.failing
    if all(tensor.role == "whole" for tensor in failing):
        against = "one call on the whole signal"
    first = min(failing, key=lambda tensor: tensor.first_bad_step or 0)
    return (
        f"{len(failing)} of {len(outcome.tensors)} tensors differ from {against}, "
        f"first '{first.name}' at step {first.first_bad_step}: {first.problem}"
    )


def under_xfail(result: Result, xfail: XFail, cause: object) -> Result:
    """An xfail excuses a failure at its stage, and makes a pass an error."""
    if xfail.schedules is not None and result.schedule not in xfail.schedules:
        return result
    if isinstance(cause, CaseError | DeviceError):
        what = "a mistake in the case" if isinstance(cause, CaseError) else "a failure of the device"
        return replace(result, message=f"{result.message}\nThe case's xfail does not cover {what}.")
    if result.failed and result.stage == xfail.stage:
        return replace(result, verdict="xfail", message=f"{xfail.reason}\n{result.message}")
    if result.failed:
        return replace(result, message=f"{result.message}\nThe case's xfail covers only the stage '{xfail.stage}'.")
    if result.passed and result.schedule != EXPLORE:
        message = f"unexpected pass: remove the xfail, or limit it with 'schedules'. Its reason: {xfail.reason}"
        return replace(result, verdict="error", stage=xfail.stage, message=message)
    return result
