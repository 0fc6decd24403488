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
    "Saving value type of int64 into a builtin type of int32",
    "Saving value type of float64 into a builtin type of fp32",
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
    """Warn once of each thing that coremltools logs or warns about a model. A failure speaks for itself."""
    with captured_log() as records, warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", ResourceWarning)
        yield
    messages = [record.getMessage() for record in records] + [str(warning.message) for warning in caught or ()]
    for message in dict.fromkeys(messages):
        if not any(phrase in message for phrase in ROUTINE):
            warnings.warn(f"coremltools: {message.strip()}", stacklevel=1)
