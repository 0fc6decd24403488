"""coremltools' chatter: dropped where it says nothing about the model, and turned into warnings where it does."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from logging.handlers import BufferingHandler
from sys import maxsize

from equiv.records.errors import EquivError

# These say nothing about what the converted model computes.
ROUTINE = (
    "Tuple detected at graph output",
    "has been renamed to",
    "embedding (gather) layer does not support any inputs besides",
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
    with captured_log(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module("coremltools")


@contextmanager
def converter_messages() -> Iterator[None]:
    """Warn once of each thing that the converter says about a model, and give its failures their place."""
    with captured_log() as records, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", ResourceWarning)
        try:
            yield
        except Exception as error:
            # Only the log says which operator or pass it was at.
            places = [record.getMessage().strip() for record in records if record.levelno >= logging.ERROR]
            lines = [f"coremltools cannot convert the model. {type(error).__name__}: {str(error).strip()}", *places]
            raise EquivError("\n".join(lines)) from error
    messages = [record.getMessage() for record in records] + [str(warning.message) for warning in caught or ()]
    for message in dict.fromkeys(messages):
        if not any(phrase in message for phrase in ROUTINE):
            warnings.warn(f"coremltools: {message.strip()}", stacklevel=1)
