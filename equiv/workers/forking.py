"""Starting workers by forking a template: a process that has imported their modules, and run nothing.

A template for more imports is itself forked from the one for fewer, so torch is imported once in a run.
`template.py` is the other side.
"""

import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from equiv.workers.processes import Imports, close_quietly, end_tree, start_python, tail_of

_templates: dict[Imports, "Template"] = {}


class Child:
    """A process that a template forks. Only the template can wait for it, and reports its id and its exit code."""

    def __init__(self, template: "Template", streams: Sequence[int], modules: Sequence[str] | None) -> None:
        self._template = template
        self._numbers: list[int] = []
        self._is_orphaned = False
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._reports = os.fdopen(reading, "rb", buffering=0)
        with suppress(OSError):  # If the template is dead, the reports end at once.
            socket.send_fds(template.orders, [json.dumps(modules).encode()], [*streams, writing])
        os.close(writing)

    @property
    def pid(self) -> int | None:
        """None until it is forked."""
        self._read_reports()
        return self._numbers[0] if self._numbers else None

    def poll(self) -> int | None:
        self._read_reports()
        if len(self._numbers) == 2:
            return self._numbers[1]
        return self._template.process.poll() if self._is_orphaned else None

    def _read_reports(self) -> None:
        while not self._reports.closed and (text := self._reports.read(64)) is not None:
            self._numbers += map(int, text.split())
            if not text:
                self._is_orphaned = len(self._numbers) < 2
                self._reports.close()

    def kill(self) -> None:
        """One that is not forked yet will find its input closed, and exit."""
        if (pid := self.pid) and len(self._numbers) < 2:
            end_tree(pid)
        self._reports.close()


class Template:
    def __init__(self, imports: Imports) -> None:
        self.log: IO[bytes] = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.process: subprocess.Popen[bytes] | Child
        with theirs:
            if len(imports) == 1:
                streams = {"stdin": theirs, "stdout": self.log, "stderr": self.log}
                self.process = start_python("equiv.workers.template", imports[0], **streams)
            else:
                log = self.log.fileno()
                self.process = Child(_template(imports[:-1]), [theirs.fileno(), log, log], imports[-1])

    def stop(self) -> None:
        self.process.kill()
        if isinstance(self.process, subprocess.Popen):
            self.process.wait()
        self.orders.close()
        self.log.close()


class ForkedProcess:
    def __init__(self, template: Template) -> None:
        self.log: IO[bytes] = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        their_input, requests = os.pipe()
        replies, their_output = os.pipe()
        self.requests: IO[bytes] = os.fdopen(requests, "wb")
        self.replies: IO[bytes] = os.fdopen(replies, "rb")
        self._template = template
        self._child = Child(template, [their_input, their_output, self.log.fileno()], None)
        os.close(their_input)
        os.close(their_output)

    def exit_code(self) -> int | None:
        code = self._child.poll()
        if code is not None and self._child.pid is None and not (self._template.log.closed or tail_of(self.log)):
            self.log.write(tail_of(self._template.log).encode())  # An import brought the template down.
        return code

    def kill(self) -> None:
        self._child.kill()
        close_quietly(self.requests)
        self.log.close()


def _template(imports: Imports) -> Template:
    if imports in _templates and _templates[imports].process.poll() is not None:
        _templates.pop(imports).stop()
    if imports not in _templates:
        _templates[imports] = Template(imports)
    return _templates[imports]


def prepare(imports: Imports) -> None:
    _template(imports)


def start(imports: Imports) -> ForkedProcess:
    return ForkedProcess(_template(imports))


def stop_all() -> None:
    while _templates:
        _templates.popitem()[1].stop()
