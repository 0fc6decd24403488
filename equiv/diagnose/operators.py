"""From the tensors that differ in a converted model to the calls that make them differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from equiv.diagnose.blame import WELL_WITHIN
from equiv.diagnose.excerpts.narrowing import wrong_parts
from equiv.diagnose.excerpts.trials import Trial, Trials
from equiv.diagnose.jobs import BackendRun
from equiv.diagnose.tape.records import Operation, Tape
from equiv.diagnose.taps import Tap
from equiv.records.results import Diagnosis

WIDENING = 4
MOST_LISTED = 8


def find_calls(
    trials: Trials, taps: Sequence[Tap], observed: BackendRun, suspects: Sequence[Tap]
) -> tuple[Trial, bool] | None:
    """The smallest excerpt that is wrong alone, and whether it was shown to cause the suspect taps' errors."""
    tape, results = trials.tape, trials.where.results

    def value_at(tap: Tap) -> str | None:
        return tape.results[results.index(tap.name)] if tap.is_result else tape.taps.get(tap.address)

    compared = {tap: value for tap in taps if tap.name in observed.reading and (value := value_at(tap))}
    agreeing = {value for tap, value in compared.items() if observed.reading[tap.name].tolerance_used < WELL_WITHIN}
    targets = {tap.name: compared[tap] for tap in suspects if tap in compared}
    unexplained = None
    for region in _regions(tape, targets, agreeing):
        for trial in wrong_parts(trials, region):
            if trials.explains(trial, observed, targets):
                return trial, True
            unexplained = unexplained or (trial, False)
    return unexplained


def _regions(tape: Tape, targets: Mapping[str, str], agreeing: set[str]) -> Iterator[list[Operation]]:
    """The operations since the last tensors that agree, and then ever more of those before.

    A tensor that agrees may yet hold an error that a later layer magnifies, or be half of a fusion.
    """
    every = tape.leading_to(targets.values())
    region = tape.leading_to(targets.values(), agreeing)
    while region:
        yield region
        if len(region) == len(every):
            return
        wider = {*region, *every[-WIDENING * (len(region) + 1) :]}
        region = [operation for operation in every if operation in wider]


def describe_calls(trial: Trial, is_explained: bool, root: Path) -> Diagnosis:
    assert trial.worst
    origins = [operation.origin for operation in trial.excerpt.operations]
    problem = trial.worst.problem
    if len(origins) == 1:
        notes = [f"Converted alone and given the reference's inputs, this call differs from PyTorch: {problem}."]
    else:
        notes = [
            f"Converted alone and given the reference's inputs, these {len(origins)} calls differ from PyTorch: "
            f"{problem}. No fewer were found to. They are: {listed(trial, root)}."
        ]
    if not is_explained:
        notes.append("Not confirmed: that may be another fault, as it was not shown to cause the model's error.")
    return place_of(trial, root, notes, is_explained)


def place_of(trial: Trial, root: Path, notes: Sequence[str], is_shown: bool) -> Diagnosis:
    """An excerpt's line is that of its last call, and its module the innermost that holds them all."""
    origins = [operation.origin for operation in trial.excerpt.operations]
    is_long = len(origins) > MOST_LISTED
    if is_shown and is_long:
        notes = [*notes, "Not confirmed: the line is only the last of them, and the fault may lie in any."]
    found = origins[-1].diagnosis(root, notes, confirmed=is_shown and not is_long)
    holder = next(call for call in origins[-1].call.lineage() if all(call in o.call.lineage() for o in origins))
    operators = dict.fromkeys(origin.operator for origin in origins[-MOST_LISTED:])
    return replace(found, module=holder.path, operator=", ".join(operators))


def listed(trial: Trial, root: Path) -> str:
    places = [operation.origin.describe(root) for operation in trial.excerpt.operations]
    return "; ".join(["..."] * (len(places) > MOST_LISTED) + places[-MOST_LISTED:])
