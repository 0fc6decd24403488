"""Starting workers as new interpreters. Importing torch takes seconds, so a spare is always on its way."""

import subprocess
import tempfile
from typing import IO

from equiv.workers.processes import OUR_IMPORTS, TORCH_IMPORTS, Imports, close_quietly, end_tree, start_python

_spares: dict[Imports, "SpawnedProcess"] = {}


class SpawnedProcess:
    def __init__(self, imports: Imports) -> None:
        self.log: IO[bytes] = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        modules = [module for group in imports for module in group]
        pipe = subprocess.PIPE
        self._process = start_python("equiv.workers.child", modules, stdin=pipe, stdout=pipe, stderr=self.log)
        assert self._process.stdin
        assert self._process.stdout
        self.requests = self._process.stdin
        self.replies = self._process.stdout

    def exit_code(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        if self.exit_code() is None:
            end_tree(self._process.pid)
        self._process.wait()
        close_quietly(self.requests)
        self.log.close()


def prepare(imports: Imports) -> None:
    shared = _shared(imports)
    if shared not in _spares:
        _spares[shared] = SpawnedProcess(shared)


def start(imports: Imports) -> SpawnedProcess:
    prepare(imports)
    process = _spares.pop(_shared(imports))
    prepare(imports)
    return process


def _shared(imports: Imports) -> Imports:
    """There is one spare with torch and one without, as each costs its imports. A job imports the rest itself."""
    return TORCH_IMPORTS if imports[: len(TORCH_IMPORTS)] == TORCH_IMPORTS else OUR_IMPORTS


def stop_all() -> None:
    while _spares:
        _, spare = _spares.popitem()
        spare.kill()
        spare.replies.close()
