"""From an excerpt that fails to the fewest of its operations that still do."""

from collections.abc import Callable, Iterator, Sequence

from equiv.diagnose.blame import CLEAR
from equiv.diagnose.excerpts.trials import Trial, Trials
from equiv.diagnose.tape.records import Operation, ancestors

Fails = Callable[[Trial], bool]

MOST_SUSPECTS = 3
FEW = 8
"""Up to this many operations, it is worth trying to leave out each."""


def wrong_parts(trials: Trials, operations: Sequence[Operation]) -> Iterator[Trial]:
    """Smallest excerpts of these operations that differ from PyTorch, the likeliest first."""

    def differs(trial: Trial) -> bool:
        return trial.differs

    trials.sample(operations)
    for suspect in _suspects(trials, operations):
        if found := _with_least_context(trials, ancestors(operations, suspect.results), differs):
            yield found
    # A fusion happens only where nothing in between is returned.
    if trials.attempt(operations).differs:
        yield smallest(trials, operations, differs)


def smallest(trials: Trials, operations: Sequence[Operation], fails: Fails) -> Trial:
    """The operations must fail together. Halving finds the last that is needed, and then what that one needs."""
    middle = len(operations) // 2
    for half in (operations[:middle], operations[middle:]) if middle > FEW else ():
        if fails(trials.attempt(half)):  # Short excerpts convert faster than long beginnings.
            return smallest(trials, half, fails)
    passing, failing = 0, len(operations)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if fails(trials.attempt(operations[:middle])):
            failing = middle
        else:
            passing = middle
    first_part = operations[:failing]
    found = _with_least_context(trials, ancestors(first_part, first_part[-1].results), fails)
    return found or _thinned(trials, trials.attempt(first_part), fails)


def _suspects(trials: Trials, operations: Sequence[Operation]) -> list[Operation]:
    """One conversion that returns every result shows which operations are off by themselves."""
    every = [value for operation in operations for value in operation.results if all(trials.tape.shapes[value])]
    variable = [value for value in every if value in trials.tape.variables]
    if len(operations) == 1 or not variable:
        return []
    exposed = trials.attempt(operations, variable)
    if exposed.ran is None:
        return []
    errors = trials.own_errors(exposed)
    off = [operation for operation in operations if errors[operation] > 1]
    return sorted(off, key=lambda operation: errors[operation] < CLEAR)[:MOST_SUSPECTS]


def _with_least_context(trials: Trials, operations: Sequence[Operation], fails: Fails) -> Trial | None:
    """The last operation with as few of the others as make it fail, the nearest first."""
    nearest = _by_distance(operations)
    count = 1
    while True:
        chosen = set(nearest[:count])
        trial = trials.attempt([operation for operation in operations if operation in chosen])
        if fails(trial):
            return _thinned(trials, trial, fails)
        if count >= len(operations):
            return None
        count *= 2


def _by_distance(operations: Sequence[Operation]) -> list[Operation]:
    producers = {value: operation for operation in operations for value in operation.results}
    found = [operations[-1]]
    for operation in found:
        parents = dict.fromkeys(producers[value] for value in operation.reads if value in producers)
        found += [parent for parent in parents if parent not in found]
    return found


def _thinned(trials: Trials, trial: Trial, fails: Fails) -> Trial:
    """Without the operations that it can do without. The last stays."""
    operations = trial.excerpt.operations
    stride = -(-len(operations) // FEW)
    for start in range(0, len(operations) - 1, stride):
        dropped = operations[:-1][start : start + stride]
        rest = [operation for operation in trial.excerpt.operations if operation not in dropped]
        if fails(smaller := trials.attempt(rest)):
            trial = smaller
    has_shrunk = len(trial.excerpt.operations) < len(operations)
    return _thinned(trials, trial, fails) if stride > 1 and has_shrunk else trial
