"""Digests of files and of values."""

import hashlib
from pathlib import Path


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def repr_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:40]
