"""A stream of a backend's results, held against the reference's."""

import math
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from equiv.case.schema import Valid
from equiv.compare.judge import Judge
from equiv.compare.measure import real
from equiv.records.errors import CaseError, suggest
from equiv.records.results import Role, TensorResult
from equiv.records.tensors import Array, Arrays, Precision, Step
from equiv.records.tolerance import Tolerance


class Comparison:
    """Judges the tensors named in `roles`, in memory that does not grow with the steps."""

    def __init__(
        self,
        roles: Mapping[str, Role],
        tolerances: Mapping[str, Tolerance],
        precision: Precision,
        steps: int,
        valid: Mapping[str, Valid] = MappingProxyType({}),
        allow_nan: bool = False,
    ) -> None:
        calibrated = Tolerance()
        self._judges = {
            name: Judge(name, role, tolerances.get(name, calibrated), precision, steps, allow_nan)
            for name, role in roles.items()
        }
        self._precision = precision
        self._valid = valid
        self._step = 0

    def add(self, step: Step, actual: Arrays) -> None:
        """Call once for each step, in order."""
        floors = step.floors.get(self._precision, {})
        with np.errstate(all="ignore"):
            for name, judge in self._judges.items():
                wanted, got = step.expected[name], actual.get(name)
                if got is None:
                    judge.refuse(self._step, "missing from the backend's results")
                elif got.shape != wanted.shape:
                    judge.refuse(self._step, f"shape {list(got.shape)}, expected {list(wanted.shape)}")
                elif got.dtype.kind in "OSU" or (got.dtype.kind == "c") != (wanted.dtype.kind == "c"):
                    judge.refuse(self._step, f"type {got.dtype}, expected {wanted.dtype}")
                else:
                    wanted, got, valid = real(wanted), real(got), None
                    if name in self._valid:
                        valid = _valid_part(name, wanted.shape, self._valid[name], step)
                        wanted, got = (np.where(valid, x, np.zeros((), x.dtype)) for x in (wanted, got))
                    judge.add(self._step, wanted, got, floors.get(name), valid)
        self._step += 1

    def tensors(self) -> tuple[TensorResult, ...]:
        judges = self._judges.values()
        lost_at = min((judge.lost_at for judge in judges if judge.lost_at is not None), default=math.inf)
        return tuple(judge.result(lost_at) for judge in judges)

    def warnings(self) -> tuple[str, ...]:
        return tuple(warning for judge in self._judges.values() for warning in judge.warnings())

    def unjudged(self) -> tuple[str, ...]:
        """Why some tensors' passes mean nothing. While there is any such message, the check has not passed."""
        return tuple(message for judge in self._judges.values() if (message := judge.unjudged()))


def _valid_part(name: str, shape: tuple[int, ...], valid: Valid, step: Step) -> Array:
    known = step.feed | step.expected
    if valid.length not in known:
        raise CaseError(f"valid.{name}.length: there is no tensor '{valid.length}'. {suggest(valid.length, known)}")
    if not -len(shape) <= valid.axis < len(shape):
        raise CaseError(f"valid.{name}.axis is {valid.axis}, but '{name}' has shape {list(shape)}; correct the axis")
    axis, lengths = valid.axis % len(shape), np.asarray(known[valid.length])
    if lengths.size != 1 and (axis == 0 or lengths.size != shape[0]):
        raise CaseError(
            f"valid.{name}.length: '{valid.length}' has shape {list(lengths.shape)}; it must be one number, "
            f"or one for each item along axis 0 of {list(shape)}"
        )
    positions = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(positions < lengths.reshape(-1, *[1] * (len(shape) - 1)), shape)
