"""coremltools' chatter: dropped where it says nothing about the model, and turned into warnings where it does."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from logging.handlers import BufferingHandler
from sys import maxsize

# Said of every model, or of choices that the conversion makes on purpose.
ROUTINE = (
    "Tuple detected at graph output",
    "has been renamed to",
)


@contextmanager
def captured_log() -> Iterator[list[logging.LogRecord]]:
    """Hold back coremltools' log and its progress bars."""
    logger = logging.getLogger("coremltools")
    handler = BufferingHandler(maxsize)
    handler.setLevel(logging.WARNING)
    records = handler.buffer
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    try:
        with redirect_stderr(io.StringIO()):
            yield records
    finally:
        logger.handlers, logger.propagate = before


def import_quietly() -> None:
    """Off macOS the import reports each of Apple's libraries as missing."""
    with captured_log(), warnings.catch_warnings(action="ignore"):
        import_module("coremltools")


@contextmanager
def log_as_warnings() -> Iterator[None]:
    records: list[logging.LogRecord] = []
    try:
        with captured_log() as records:
            yield
    finally:
        for message in dict.fromkeys(record.getMessage().strip() for record in records):
            if not any(phrase in message for phrase in ROUTINE):
                warnings.warn(f"coremltools: {message}", stacklevel=1)
