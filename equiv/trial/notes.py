"""What a converter said, cut down to what concerns the user's model."""

import linecache
import re
from collections.abc import Sequence
from pathlib import Path
from warnings import WarningMessage

from equiv.isolation.failures import is_users

MAX_NOTES = 30


def summarise(caught: Sequence[WarningMessage]) -> tuple[str, ...]:
    notes: dict[str, None] = {}
    asserts = set()
    for warning in caught:
        sentence = re.split(r"(?<=[a-z)]{2}\.)\s", " ".join(str(warning.message).split()))[0][:300]
        if warning.category.__name__ == "TracerWarning":
            source = linecache.getline(warning.filename, warning.lineno).strip()
            if source.startswith("assert"):
                asserts.add((warning.filename, warning.lineno))
            else:
                place = f"{Path(warning.filename).name}:{warning.lineno}"
                if not any(note.startswith(f"{place}: ") for note in notes):
                    notes[f"{place}: tracing froze a value in `{source}`. {sentence}"] = None
        elif not issubclass(warning.category, DeprecationWarning | FutureWarning) or is_users(warning.filename):
            notes[sentence] = None
    lines = list(notes)[:MAX_NOTES]
    if len(notes) > MAX_NOTES:
        lines.append(f"and {len(notes) - MAX_NOTES} more")
    if asserts:
        lines.append(f"tracing dropped {len(asserts)} assert(s), which changes no result")
    return tuple(lines)
