"""A stream of a backend's results, held against the reference's."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from equiv.case.schema import Valid
from equiv.compare.calibration import Calibration
from equiv.compare.judge import Judge
from equiv.compare.measure import real
from equiv.compare.order import check_axis, in_order_of
from equiv.compare.rules import SHAPE_VARIES
from equiv.records.arithmetic import Arithmetic
from equiv.records.errors import CaseError, suggest
from equiv.records.results import Role, TensorResult
from equiv.records.tensors import Array, Arrays, Precision, Step
from equiv.records.tolerance import Tolerance

NOTHING_COMPARED = (
    "no element was compared: every tensor is empty, or outside its `valid` length, at every step. "
    "Give the model longer chunks, or more of them."
)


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
        arithmetic: Arithmetic = "ieee",
    ) -> None:
        self._roles = roles
        self._tolerances = {name: tolerances.get(name, Tolerance()) for name in roles}
        self._judges = {
            name: Judge(name, role, self._tolerances[name], precision, arithmetic, steps, allow_nan)
            for name, role in roles.items()
        }
        self._precision = precision
        self._valid = valid
        self._step = 0

    def add(self, step: Step, actual: Arrays) -> None:
        """Call once for each step, in order."""
        floors = step.floors.get(self._precision, {})
        with np.errstate(all="ignore"):
            for name in self._judges:
                self._add_tensor(name, step, actual.get(name), Calibration.unpack(floors.get(name)))
        self._step += 1

    def tensors(self) -> tuple[TensorResult, ...]:
        judges = self._judges.values()
        lost = min(filter(None, (judge.lost_state for judge in judges)), default=None)
        results = tuple(judge.result(lost) for judge in judges)
        if self._is_empty():
            return tuple(replace(result, unjudged=NOTHING_COMPARED) for result in results)
        return results

    def warnings(self) -> tuple[str, ...]:
        found = [warning for judge in self._judges.values() for warning in judge.warnings()]
        if not self._is_empty():
            found += [
                f"no element of '{name}' was compared: it is empty, or outside its `valid` length, at every step."
                for name, judge in self._judges.items()
                if judge.is_empty and self._roles[name] != "state"
            ]
        return tuple(dict.fromkeys(found))

    def unjudged(self) -> tuple[str, ...]:
        """Why some tensors' passes mean nothing."""
        return tuple(dict.fromkeys(tensor.unjudged for tensor in self.tensors() if tensor.unjudged))

    def _is_empty(self) -> bool:
        return all(judge.is_empty for judge in self._judges.values())

    def _add_tensor(self, name: str, step: Step, got: Array | None, calibration: Calibration) -> None:
        judge, tolerance, wanted = self._judges[name], self._tolerances[name], step.expected[name]
        if got is None:
            judge.refuse(self._step, "missing from the backend's results")
            return
        if problem := _unpairable(wanted, got, calibration):
            judge.refuse(self._step, problem)
            return
        valid = None
        if name in self._valid:
            valid = _valid_part(name, wanted.shape, self._valid[name], step)
            wanted, got = (np.where(valid, x, np.zeros((), x.dtype)) for x in (wanted, got))
        if tolerance.unordered and wanted.size > 1:
            check_axis(name, wanted.shape, tolerance.axis)
            got = in_order_of(wanted, got, tolerance.axis, valid)
        if valid is not None and wanted.dtype.kind == "c":
            valid = np.stack([valid, valid], -1)
        judge.add(self._step, real(wanted), real(got), calibration, valid)


def _unpairable(wanted: Array, got: Array, calibration: Calibration) -> str:
    """Why the elements of the two cannot be paired, if that is so."""
    if got.shape != wanted.shape:
        problem = f"shape {list(got.shape)}, expected {list(wanted.shape)}"
        return f"{problem}; {SHAPE_VARIES}" if calibration.shape_varies else problem
    if got.dtype.kind in "OSU" or (got.dtype.kind == "c") != (wanted.dtype.kind == "c"):
        return f"type {got.dtype}, expected {wanted.dtype}"
    return ""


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
