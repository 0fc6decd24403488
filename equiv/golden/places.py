"""Where goldens live, and which of them no case uses."""

import hashlib
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from equiv.case import is_case_file, load_case
from equiv.golden.container import Container, Damaged
from equiv.golden.store import FORMAT
from equiv.records.errors import CaseError

SUFFIX = ".safetensors"
OUTSIDE = "_outside"


def stem(case_file: Path) -> str:
    return case_file.name[: case_file.name.lower().rindex(".case.")]


def _file_name(schedule: str) -> str:
    """Percent-encodes whatever would leave the folder, hide the file, or be refused on Windows."""
    unsafe = r'[<>:"/\\|?*%]|^\.|^(?=(con|prn|aux|nul|com\d|lpt\d)($|\.)).'
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", schedule, flags=re.I)


def golden_path(golden_dir: Path, root: Path, case_file: Path, schedule: str) -> Path:
    folder = case_file.parent
    below = folder.relative_to(root) if folder.is_relative_to(root) else Path(OUTSIDE, *folder.parts[1:])
    name = stem(case_file)
    return golden_dir / below / (name if name.strip(".") else f"_{name}") / (_file_name(schedule) + SUFFIX)


def lock(golden: Path) -> FileLock:
    """Kept out of the golden folder, which is committed."""
    name = hashlib.sha256(bytes(Path.home()) + bytes(golden)).hexdigest()[:24]
    return FileLock(Path(tempfile.gettempdir(), f"equiv-{name}.lock"))


def unused(root: Path, golden_dir: Path) -> list[Path]:
    """Goldens whose case file or schedule is gone. What was selected for a run plays no part."""

    @cache
    def case_files(folder: Path) -> dict[str, Path]:
        return {stem(path): path for path in folder.iterdir() if is_case_file(path)} if folder.is_dir() else {}

    def is_used(golden: Path) -> bool:
        parts = golden.parent.relative_to(golden_dir).parts
        case = Path(root.anchor, *parts[1:]) if parts[:1] == (OUTSIDE,) else Path(root, *parts)
        case_file = case_files(case.parent).get(case.name)
        try:
            return case_file is not None and golden.stem in map(_file_name, load_case(case_file, root).schedules)
        except CaseError:  # It may only lack an environment variable here.
            return True

    return [path for path in sorted(golden_dir.rglob(f"*{SUFFIX}")) if not is_used(path) and _is_golden(path)]


def _is_golden(path: Path) -> bool:
    with suppress(Damaged, OSError):
        return Container(path).metadata.get("format") == FORMAT
    return False
