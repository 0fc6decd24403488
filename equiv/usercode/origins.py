"""Whose a file is."""

import os
import site
import sysconfig
from functools import cache
from pathlib import Path


def is_users(path: str) -> bool:
    """Whether this file or folder belongs to neither Python, an installed package nor us."""
    return os.path.isabs(path) and not (is_pythons(path) or is_installed(path) or is_ours(path))  # noqa: PTH117


def is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_package_folders())


def is_pythons(path: str) -> bool:
    """Whether it is part of the standard library, inside which `site-packages` may lie."""
    return (path + os.sep).startswith(_standard_folders()) and not is_installed(path)


def is_ours(path: str) -> bool:
    return (path + os.sep).startswith(_own_folders())


@cache
def _package_folders() -> tuple[str, ...]:
    configured = map(sysconfig.get_path, ("purelib", "platlib"))
    return _prefixes(*configured, *site.getsitepackages(), site.getusersitepackages())


@cache
def _standard_folders() -> tuple[str, ...]:
    configured = map(sysconfig.get_path, ("stdlib", "platstdlib"))
    return _prefixes(*configured, str(Path(sysconfig.__file__).parent))


@cache
def _own_folders() -> tuple[str, ...]:
    return _prefixes(str(Path(__file__).parents[1]))


def _prefixes(*folders: str) -> tuple[str, ...]:
    """Each by both its names, since Homebrew's Python is configured with a link and loads from where that leads."""
    return tuple({name + os.sep for folder in folders for name in (folder, os.path.realpath(folder))})
