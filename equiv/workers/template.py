"""The inside of a template: import modules, then fork a worker, or a further template, for each order.

It never runs an operator, since torch and ncnn hang in a fork of a process that has computed on several threads.
"""

import json
import os
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

from equiv.workers import child
from equiv.workers.processes import end_children

REAPING_SECONDS = 0.05


def main(modules: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    wanted: Sequence[str] | None = modules
    while wanted is not None:
        child.preload(wanted)
        wanted = _fork_on_order()
    child.serve()


def _fork_on_order() -> Sequence[str] | None:
    """Returns only in a child: with the modules that it is to add as a template, or None for a worker."""
    orders = socket.socket(fileno=os.dup(0))
    reports: dict[int, int] = {}
    while True:
        is_ready = select.select([orders], [], [], REAPING_SECONDS if reports else None)[0]
        _report_exits(reports)
        if not is_ready:
            continue
        order, descriptors, _, _ = socket.recv_fds(orders, 2**16, 4)
        if not order:  # The caller is gone, however it went, and nothing may outlive it.
            end_children(os.getpid())
            os._exit(0)
        *streams, report = descriptors
        if pid := os.fork():
            reports[pid] = report
            _send(report, pid)
            _close(streams)
            continue
        orders.close()
        for standard, stream in enumerate(streams):
            os.dup2(stream, standard)
        _close([*descriptors, *reports.values()])
        return json.loads(order)  # type: ignore[no-any-return]


def _report_exits(reports: dict[int, int]) -> None:
    for pid in list(reports):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            _send(reports[pid], os.waitstatus_to_exitcode(status))
            os.close(reports.pop(pid))


def _send(report: int, number: int) -> None:
    with suppress(BrokenPipeError):  # The caller has lost interest.
        os.write(report, b"%d\n" % number)


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
