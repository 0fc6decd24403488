"""What must hold between the keys of a case."""

import math
from collections.abc import Mapping

import numpy as np

from equiv.case.document import Keys
from equiv.case.fields import MAX_ELEMENTS, SEEN, TIME
from equiv.case.schema import EXPLORE, CaseFile, Schedule, Target, Tensor
from equiv.records.errors import suggest
from equiv.records.tensors import next_name


class Mistake(ValueError):
    def __init__(self, keys: Keys, message: str) -> None:
        super().__init__(f"{'.'.join(map(str, keys))}: {message}")
        self.keys = keys
        self.message = message


def check(case: CaseFile) -> None:
    _check_names(case)
    if case.model.weights == "reference":
        raise Mistake(("model", "weights"), "'reference' is for a backend's variant; give a checkpoint file here")
    if case.model.reset and case.state:
        raise Mistake(("state",), "a model with 'reset' hides its state; remove one of the two")
    for name, tensor in case.inputs.items():
        _check_tensor(("inputs", name), tensor)
    _check_state(("state",), case.state_tensors)
    if case.model.is_onnx and not case.states_its_state and isinstance(case.state, dict):
        raise Mistake(("state",), "an ONNX file cannot take None; give each state a 'shape'")
    if not case.tensor_inputs and not case.state:
        raise Mistake(("inputs",), "none of these is a tensor; give one a 'shape'")
    if case.whole and not case.is_streamed:
        raise Mistake(("whole",), f"there is nothing to join, as no input has a '{TIME}' axis")
    if case.explore and case.explore.chunk and not case.is_streamed:
        raise Mistake(("explore", "chunk"), f"no input has a '{TIME}' axis to cut into chunks")
    for name, schedule in case.schedules.items():
        _check_overrides(case, name, schedule)
        _check_sizes(case, schedule)
        if "schedules" in case.model_fields_set:
            _check_schedule(case, name, schedule)
    for name, target in case.backends.items():
        _check_target(case, name, target)


def _check_names(case: CaseFile) -> None:
    state = list(case.state) if isinstance(case.state, dict) else []
    for name in state:
        if name in case.inputs:
            raise Mistake(("state", name), "an input has this name too; rename one")
    taken = dict.fromkeys([*state, *map(next_name, state)], "state")
    for index, name in enumerate(case.outputs):
        if name in taken:
            raise Mistake(("outputs", index), f"'{name}' is already {taken[name]}; list each other result once")
        taken[name] = "listed"
    files: dict[str, str] = {}
    for name in case.schedules:
        if name.lower() == EXPLORE:
            raise Mistake(("schedules", name), "this name is reserved for the search; choose another")
        if files.setdefault(name.lower(), name) != name:
            raise Mistake(("schedules", name), f"this and '{files[name.lower()]}' are one file on macOS; rename one")


def _check_tensor(keys: Keys, tensor: Tensor) -> None:
    if tensor.shape is None:
        if tensor.sources != ["constant"]:
            raise Mistake(keys, "add a 'shape' ([] for a scalar); only a 'constant' can do without")
        return
    kind = np.dtype(tensor.dtype).kind
    if tensor.is_stored and (tensor.shape.count(TIME) > 1 or SEEN in tensor.shape):
        raise Mistake((*keys, "shape"), f"stored values can have one '{TIME}' axis, and no '{SEEN}' axis")
    if tensor.derived == "positions" and TIME not in tensor.shape:
        raise Mistake((*keys, "shape"), f"positions run along a '{TIME}' axis; add one")
    if kind in "iu" and not tensor.sources and keys[0] in ("inputs", "schedules"):
        raise Mistake(keys, "random integers need a 'range: [low, high]'")
    if tensor.range:
        limits = (0, 2) if kind == "b" else _span(tensor.dtype)
        whole = kind in "fc" or all(end.is_integer() for end in tensor.range)
        if not (whole and limits[0] <= tensor.range[0] and tensor.range[1] <= limits[1]):
            raise Mistake((*keys, "range"), f"these ends do not fit {tensor.dtype}; change them or the 'dtype'")
    if tensor.sources == ["constant"]:
        _check_constant((*keys, "constant"), tensor)


def _span(dtype: str) -> tuple[float, float]:
    if np.dtype(dtype).kind in "fc":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return np.iinfo(dtype).min, np.iinfo(dtype).max + 1


def _check_constant(keys: Keys, tensor: Tensor) -> None:
    if not isinstance(tensor.constant, int | float):
        raise Mistake(keys, "with a 'shape' this must be one number; for several, use 'values'")
    kind = np.dtype(tensor.dtype).kind
    low, high = (0, 2) if kind == "b" else _span(tensor.dtype)
    if kind in "fc":
        fits = low <= tensor.constant <= high or str(tensor.constant).endswith(("inf", "nan"))
    else:
        fits = low <= tensor.constant < high and tensor.constant == int(tensor.constant)
    if not fits:
        raise Mistake(keys, f"{tensor.constant} does not fit {tensor.dtype}; change it or the 'dtype'")


def _check_state(keys: Keys, state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if tensor.shape is None:
            raise Mistake((*keys, name), "add a 'shape', or write null for state that starts as None")
        if tensor.derived or {TIME, SEEN} & set(tensor.shape):
            raise Mistake((*keys, name), "give the state as it starts, with fixed sizes; a cache may start at size 0")
        _check_tensor((*keys, name), tensor)


def _check_overrides(case: CaseFile, name: str, schedule: Schedule) -> None:
    for input_name, source in schedule.inputs.items():
        keys = ("schedules", name, "inputs", input_name)
        if input_name not in case.tensor_inputs:
            raise Mistake(keys, f"the case has no such tensor input. {suggest(input_name, case.tensor_inputs)}")
        _check_tensor(keys, case.inputs[input_name].with_source(source))


def _check_schedule(case: CaseFile, name: str, schedule: Schedule) -> None:
    keys = ("schedules", name)
    tensors = case.inputs_for(schedule).values()
    if case.is_streamed and not (schedule.chunk or schedule.chunks):
        raise Mistake(keys, f"add 'chunk' or 'chunks', to say how the '{TIME}' axis is cut")
    cutting = schedule.model_fields_set - {"steps", "sizes", "inputs"}
    if cutting and not case.is_streamed and not any(tensor.derived for tensor in tensors):
        raise Mistake(
            (*keys, min(cutting)), f"no input has a '{TIME}' axis; name one in a 'shape', or give only 'steps'"
        )
    ends = schedule.frames or any(tensor.is_stored and tensor.time_axis is not None for tensor in tensors)
    if not (schedule.steps or schedule.chunks or ends or (not case.is_streamed and any(t.is_stored for t in tensors))):
        raise Mistake(keys, "add 'steps'; only a 'file' input or 'frames' can say where the stream ends")


def _check_sizes(case: CaseFile, schedule: Schedule) -> None:
    chunks = schedule.chunks or (schedule.first or 1, schedule.chunk or 1)
    widest = max(*chunks, case.explore.chunk[1] if case.explore and case.explore.chunk else 1)
    context = max(schedule.left + schedule.right, *((t.left or 0) + (t.right or 0) for t in case.backends.values()))
    seen = sum(schedule.chunks or ()) or widest * (schedule.steps or 1)
    sizes = case.sizes | schedule.sizes | {TIME: widest + context, SEEN: seen}
    groups: list[tuple[Keys, Mapping[str, Tensor]]] = [(("inputs",), case.inputs), (("state",), case.state_tensors)]
    groups += [(("backends", name, "state"), target.state) for name, target in case.backends.items()]
    for keys, tensors in groups:
        for name, tensor in tensors.items():
            for size in tensor.shape or ():
                if isinstance(size, str) and size not in sizes:
                    raise Mistake(
                        (*keys, name, "shape"),
                        f"'{size}' has no size; add 'sizes: {{{size}: N}}' to the case or to every schedule. "
                        + suggest(size, sizes),
                    )
            elements = math.prod(max(size, 1) for size in tensor.shape_at(sizes))
            if elements > MAX_ELEMENTS:
                problem = f"a step would hold {elements:,} elements and the limit is {MAX_ELEMENTS:,}; make it smaller"
                raise Mistake((*keys, name, "shape"), problem)


def _check_target(case: CaseFile, name: str, target: Target) -> None:
    keys = ("backends", name)
    _check_state((*keys, "state"), target.state)
    if name == "torch" and target.use not in (None, "torch"):
        raise Mistake((*keys, "use"), "'torch' is the reference; give this entry another name")
    if target.state and not (target.model or target.artifact):
        raise Mistake((*keys, "state"), "only an 'artifact' or a variant 'model' can have state of its own")
    if target.example and target.example not in case.schedules:
        problem = f"there is no schedule '{target.example}'. {suggest(target.example, case.schedules)}"
        raise Mistake((*keys, "example"), problem)
    for schedule in (target.xfail.schedules if target.xfail else None) or ():
        if schedule not in (*case.schedules, EXPLORE):
            problem = f"there is no schedule '{schedule}'. {suggest(schedule, case.schedules)}"
            raise Mistake((*keys, "xfail", "schedules"), problem)
