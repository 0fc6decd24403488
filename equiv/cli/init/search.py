"""Finding, among the guesses for each argument, a set that the model runs on."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from equiv.cli.init.findings import Nest
from equiv.cli.init.probe import Attempt, Guess

MAX_ATTEMPTS = 1000

Choice = tuple[int, ...]


def search(options: Mapping[str, Sequence[Nest]], attempt: Callable[[Guess], Attempt], seconds: float) -> Attempt:
    """The first attempt that works or else the one that got furthest. The furthest so far is varied first.

    The seconds are of this process, so that what is found does not depend on the load.
    """
    lists = list(options.values())
    tried: set[Choice] = set()
    frontier: list[tuple[int, int, Choice]] = []
    furthest: Attempt | None = None
    deadline = time.process_time() + seconds

    def choices() -> Iterator[Choice]:
        yield (0,) * len(lists)
        while frontier:
            yield from (choice for choice in _variations(heapq.heappop(frontier)[2], lists) if choice not in tried)

    for choice in choices():
        tried.add(choice)
        outcome = attempt({name: options[name][index] for name, index in zip(options, choice, strict=True)})
        if outcome.error is None:
            return outcome
        heapq.heappush(frontier, (-len(outcome.operations), len(tried), choice))
        if furthest is None or len(outcome.operations) > len(furthest.operations):
            furthest = outcome
        if len(tried) == MAX_ATTEMPTS or time.process_time() > deadline:
            break
    assert furthest
    return furthest


def _variations(choice: Choice, lists: Sequence[Sequence[Nest]]) -> Iterator[Choice]:
    """Change one argument, or two neighbours alike: `h` and `c` only get further together."""
    for place, guesses in enumerate(lists):
        for index, guess in enumerate(guesses):
            yield (*choice[:place], index, *choice[place + 1 :])
            if place + 1 < len(lists) and guess in lists[place + 1]:
                yield (*choice[:place], index, lists[place + 1].index(guess), *choice[place + 2 :])
