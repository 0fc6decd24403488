"""What a conversion read from outside its process, in a form that can be read again later.

A reading is a kind, a name, and what was found there. A cached conversion serves while all come out the same.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from equiv.cache.digests import file_digest, repr_digest
from equiv.usercode import is_users
from equiv.workers import Surroundings

Kind = Literal["content", "existence", "listing", "module", "variable", "all variables"]
Reading = tuple[Kind, str, str]


def read(kind: Kind, name: str, surroundings: Surroundings) -> str:
    """What is there now. Variables are digested, since their values may be secret."""
    try:
        match kind:
            case "content":
                return file_digest(Path(name)) if _file_type(name) == "file" else _file_type(name)
            case "existence":
                return _file_type(name)
            case "listing":
                return repr_digest(sorted(set(os.listdir(name)) - {"__pycache__"}))  # noqa: PTH208
            case "module":
                found = (file for file in module_files(name, surroundings.path) if _file_type(file) != "absent")
                return repr_digest(list(dict.fromkeys(found)))
            case "variable":
                return repr_digest(surroundings.environment.get(name))
            case "all variables":
                return repr_digest(sorted(surroundings.environment))
    except (OSError, ValueError):
        return "unreadable"


def still_hold(readings: Iterable[Reading], surroundings: Surroundings) -> bool:
    return all(read(kind, name, surroundings) == found for kind, name, found in readings)


def module_files(name: str, folders: Sequence[str]) -> list[str]:
    """Where the user might keep a module of this name. Installed packages are known by their versions."""
    own = [folder for folder in map(os.path.abspath, folders) if is_users(folder)]
    return [f"{folder}{os.sep}{name}{suffix}" for folder in own for suffix in ("", ".py")]


def _file_type(path: str) -> str:
    if os.path.isfile(path):  # noqa: PTH113  (pathlib raises on a name that is too long)
        return "file"
    return "other" if os.path.exists(path) else "absent"  # noqa: PTH110
