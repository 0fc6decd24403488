"""What a slow item is doing, shown at the cursor and wiped afterwards."""

import time
from typing import Any

import pytest

QUIET_SECONDS = 1.0


class StatusLine:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        self._enabled = bool(reporter and reporter.isatty and not hasattr(config, "workerinput"))
        self._since: float | None = None
        self._shown = 0

    def __call__(self, activity: str) -> None:
        self._since = self._since or time.monotonic()
        if self._enabled and time.monotonic() - self._since > QUIET_SECONDS:
            self._show(f" {activity}".encode("ascii", "replace").decode())

    def clear(self) -> None:
        self._since = None
        if self._shown:
            self._show("")

    def _show(self, text: str) -> None:
        writer: Any = self._config.get_terminal_writer()
        text = text[: max(0, writer.fullwidth - writer.width_of_current_line - 1)]
        padded = text.ljust(self._shown)
        capture: Any = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.suspend_global_capture()
        # Past the writer, which would count these characters into pytest's own line.
        writer._file.write(padded + "\b" * len(padded))
        writer.flush()
        if capture:
            capture.resume_global_capture()
        self._shown = len(text)
