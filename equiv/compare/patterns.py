"""Which stated tolerance belongs to which tensor."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from equiv.records.tolerance import Tolerance


def matches(pattern: str, name: str) -> bool:
    return pattern == name or fnmatchcase(name, pattern)


def resolve(names: Iterable[str], *layers: Mapping[str, Tolerance]) -> dict[str, Tolerance]:
    """A later layer overrides an earlier one. Within a layer a name wins, then the longest glob, then the last."""
    resolved = {}
    for name in names:
        for layer in layers:
            if name in layer:
                resolved[name] = layer[name]
            elif globs := [pattern for pattern in reversed(list(layer)) if matches(pattern, name)]:
                resolved[name] = layer[max(globs, key=lambda glob: len(glob.replace("*", "")))]
    return resolved
