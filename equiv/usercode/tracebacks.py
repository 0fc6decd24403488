"""Describing an exception by the user's frames alone."""

import os
import re
import textwrap
import traceback

from equiv.records.errors import EquivError
from equiv.usercode.origins import is_users

MAX_CHARACTERS = 3000
MAX_FRAMES = 12


def without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def describe(error: BaseException) -> str:
    if os.environ.get("EQUIV_TRACEBACK"):
        return "".join(traceback.format_exception(error))
    if isinstance(error, EquivError):
        return str(error)
    # Exporters wrap the real error in pages of advice, and the user's frames are on the innermost.
    chain = [error]
    while chain[-1].__cause__ and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__) if is_users(frame.filename)]
    text = without_colour("".join(traceback.format_exception_only(chain[-1]))).strip()
    if len(text) > MAX_CHARACTERS:
        text = f"{text[: MAX_CHARACTERS // 2]}\n...\n{text[-MAX_CHARACTERS // 2 :]}"
    return "\n".join([text, "".join(traceback.format_list(frames[-MAX_FRAMES:]))]).rstrip()


def first_line(error: BaseException) -> str:
    """What happened, short enough to go inside a sentence."""
    if os.environ.get("EQUIV_TRACEBACK"):
        return describe(error)
    line = describe(error).strip().partition("\n")[0]
    return textwrap.shorten(line, 240, placeholder=" [...]").rstrip(".")
