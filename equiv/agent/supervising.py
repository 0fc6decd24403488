"""Making sure that nothing stays behind on a device.

A runtime may crash, or hang without letting any other thread run. So it gets a process of its own, and this one
passes its input on, ends it once the host is gone, and removes its files.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from equiv.agent import wire
from equiv.agent.serving import Server


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a runtime prints must not pass for a message.
    # Both would call home, and leave a file. Older OpenVINOs have no switch, but do without that package.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    folder = Path(tempfile.gettempdir(), f"equiv-device-{uuid4().hex}")
    try:
        if sys.platform == "win32":
            Server(folder).serve(sys.stdin.buffer, replies)
        else:
            _serve_in_a_child(folder, replies)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _serve_in_a_child(folder: Path, replies: BinaryIO) -> None:
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        os.close(writing)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        Server(folder).serve(os.fdopen(reading, "rb"), replies)
        return
    os.close(reading)
    is_stopping = threading.Event()

    def stop(*_: object) -> None:
        is_stopping.set()
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    def pass_input_on() -> None:
        with suppress(OSError), os.fdopen(writing, "wb") as requests:
            while block := os.read(0, 2**16):
                requests.write(block)
                requests.flush()
            stop()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGHUP, stop)
    threading.Thread(target=pass_input_on, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0 and not is_stopping.is_set():
        wire.send(replies, {"error": f"the runtime was killed by {signal.Signals(-code).name}", "ended": True})
