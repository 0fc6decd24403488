"""Describing an exception by the user's frames alone."""

import os
import re
import site
import sysconfig
import traceback
from functools import cache
from pathlib import Path

from equiv.records.errors import EquivError

MAX_CHARACTERS = 3000
MAX_FRAMES = 12


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(folder + os.sep for folder in folders)


def is_users(filename: str) -> bool:
    """Whether this source file belongs to neither Python, an installed package nor us."""
    return Path(filename).is_absolute() and not filename.startswith(_library_folders())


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
