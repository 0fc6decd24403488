"""When a cached conversion may stand in for a fresh one.

Its key covers what is known beforehand: the model, the options and the installed software. Its readings cover what
only converting shows: the files, modules and variables that were read.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from equiv.backends import Backend
from equiv.cache import Cache, CacheUnusable, Facts, file_digest
from equiv.cache.digests import repr_digest
from equiv.cache.readings import still_hold
from equiv.export.converting import Conversion
from equiv.workers import Surroundings


def key_for(backend: Backend[Any], model_digest: str, surroundings: Surroundings) -> str:
    convert = type(backend).convert
    converter = convert.__qualname__, _source_digests(Path(inspect.getfile(convert))), backend.conversion_key()
    packages = sorted({path.name for folder in surroundings.path for path in Path(folder).glob("*.dist-info")})
    return repr_digest([model_digest, converter, _our_digests(), sys.version, packages])


def fetch(
    cache: Cache,
    key: str,
    directory: Path,
    make: Callable[[bool], Conversion],
    surroundings: Surroundings,
    while_waiting: Callable[[], None],
) -> Conversion:
    """Fill `directory` from the cache, or else by `make`, which is told whether to watch what it reads."""

    def is_current(facts: Facts) -> bool:
        return still_hold(facts["readings"], surroundings)

    made = None
    try:
        with cache.locked(key, while_waiting):
            if facts := cache.restore(key, directory, is_current):
                return Conversion(**facts)
            made = make(True)
            if not made.doubt:
                cache.store(key, directory, asdict(made))
            return made
    except CacheUnusable as error:
        return replace(made or make(False), doubt=str(error))


def _source_digests(source: Path) -> list[str]:
    """Of this file or, if it is part of a package, of all that lie beside and below it."""
    is_in_package = source.with_name("__init__.py").exists()
    return [file_digest(file) for file in (sorted(source.parent.rglob("*.py")) if is_in_package else [source])]


@cache
def _our_digests() -> list[str]:
    return _source_digests(Path(__file__).parents[1] / "__init__.py")
