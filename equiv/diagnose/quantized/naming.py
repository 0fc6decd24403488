"""Naming many layers in few words."""

import re
from collections.abc import Collection, Iterator, Sequence

from equiv.backends.quantizer import covers

MOST_NAMES = 6


def few_patterns(chosen: Sequence[str], everything: Collection[str], most: int = MOST_NAMES) -> list[str]:
    """Patterns that cover the chosen layers. To keep them few, they take in others too, but as few as they can."""
    groups = {group for name in chosen for group in _groups_of(name)}
    members = {group: {name for name in everything if covers(group, name)} for group in sorted(groups, key=_plainness)}
    members = {group: names for group, names in members.items() if len(names) < len(everything)}
    patterns = {name: {other for other in everything if covers(name, other)} for name in chosen}
    while True:
        covered = set().union(*patterns.values())
        replaced = {group: [p for p, own in patterns.items() if own <= names] for group, names in members.items()}
        # For each group that saves a name: how many more layers it takes in for each that it saves.
        prices = {
            group: (len(members[group] - covered) / (len(names) - 1), -len(names))
            for group, names in replaced.items()
            if len(names) > 1
        }
        best = min(prices, key=prices.__getitem__, default=None)
        if best is None or (prices[best][0] and len(patterns) <= most):
            return list(patterns)
        patterns = {pattern: own for pattern, own in patterns.items() if pattern not in replaced[best]}
        patterns[best] = members[best]


def _groups_of(name: str) -> Iterator[str]:
    """Each module that it lies in, and the same in every block of a numbered list."""
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        yield (path := ".".join(parts[:end]))
        yield re.sub(r"(?<![^.])\d+(?=\.)", "*", path)


def _plainness(pattern: str) -> tuple[int, int, str]:
    return pattern.count("*"), len(pattern), pattern
