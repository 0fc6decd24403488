"""Finding the first module of the reference that yields NaN or infinity."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from equiv.case import Case, Schedule
from equiv.diagnose.blame import describe, first_fault, stretch
from equiv.diagnose.inquiry import Inquiry
from equiv.diagnose.jobs import require_python
from equiv.isolation.child import begin, counted
from equiv.records.results import Diagnosis
from equiv.records.tensors import Array, Arrays, Step
from equiv.trial import Trial, Workshop
from equiv.trial.streams import NotANumber, live_steps, vetted

if TYPE_CHECKING:
    from equiv.diagnose.eager import Watch


def diagnose_nan(trial: Trial, schedule: Schedule) -> Diagnosis | None:
    inquiry = Inquiry(trial)
    with inquiry.attempt("Cannot tell the module"):
        inquiry.add(inquiry.trial.with_reference(_remembered, schedule))
    return inquiry.diagnosis


def _remembered(workshop: Workshop, schedule: Schedule) -> Diagnosis:
    """Every backend's item asks."""
    found: dict[str, Diagnosis] = workshop.keep("NaN", None, dict)
    if repr(schedule) not in found:
        found[repr(schedule)] = _find(workshop, schedule)
    return found[repr(schedule)]


def _find(workshop: Workshop, schedule: Schedule) -> Diagnosis:
    from equiv.diagnose.eager import private, watch

    workshop = private(workshop)
    require_python(workshop, workshop.case.model)
    reference, case = workshop.reference, workshop.case
    feeds = _feeds_up_to_nan(workshop, schedule)
    begin("reference", "diagnosis: looking for the first NaN")
    reference.reset()
    state: Arrays = {}
    infinity = None
    for step, feed in enumerate(counted(feeds)):
        arguments = {name: (state | feed)[name] for name in (*reference.inputs, *reference.state)}
        seen = watch(reference.module, arguments, [*reference.outputs, *reference.state])
        state = {name: seen.tensors[name] for name in reference.state}
        infinity = infinity or _first(case, seen, step, np.isinf, "infinity", feed)
    nan = _first(case, seen, step, np.isnan, "NaN", feed)
    if nan is None:
        return Diagnosis(notes=("Cannot tell the module: run again, the reference yields no NaN.",))
    # An infinity is often harmless, as in a mask. It is to blame only if it reaches the code that makes the NaN.
    if infinity and _meets_infinity(seen, arguments):
        return replace(infinity, notes=infinity.notes + nan.notes)
    return nan


def _feeds_up_to_nan(workshop: Workshop, schedule: Schedule) -> list[Arrays]:
    feeds = []

    def noted() -> Iterator[Step]:
        for step in live_steps(workshop, schedule, allow_nan=True):
            feeds.append(step.feed)
            yield step

    with suppress(NotANumber):
        for _ in vetted(workshop.case, workshop.reference.state, noted()):
            pass
    return feeds


def _marks(tensors: Arrays, test: Callable[[Array], Array]) -> dict[str, float]:
    return {name: np.inf if test(values).any() else 0.0 for name, values in tensors.items()}


def _first(
    case: Case, seen: "Watch", step: int, test: Callable[[Array], Array], what: str, feed: Arrays
) -> Diagnosis | None:
    if given := [name for name, mark in _marks(feed, test).items() if mark]:
        return Diagnosis(notes=(f"At step {step}, the case itself gives '{given[0]}' with {what} in it.",))
    if (tap := first_fault(seen.taps, _marks(seen.tensors, test))) is None:
        return None
    note = f"At step {step}, {describe(tap.author, seen.taps)} is the first to yield {what}"
    return Diagnosis(
        None, tap.author.path, tap.author.source(case.root), (f"{note}{stretch(tap, seen.taps, case.root)}.",)
    )


def _meets_infinity(seen: "Watch", arguments: Arrays) -> bool:
    if (first := first_fault(seen.taps, _marks(seen.tensors, np.isnan))) is None:
        return False
    author, earlier = first.author, seen.taps[: seen.taps.index(first)]
    inputs = [tap for tap in earlier if tap.side == "input" and tap.call is author]
    returned = [tap for tap in earlier if tap.side == "output" and tap.call.caller is author]
    tensors = [seen.tensors[tap.name] for tap in (*inputs, *returned)] + (
        [] if author.caller else [*arguments.values()]
    )
    return any(np.isinf(values).any() for values in tensors)
