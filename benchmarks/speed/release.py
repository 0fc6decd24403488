"""This tree beside the first release, on that release's own cases and goldens."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

from benchmarks.measuring import command

ROOT = Path(__file__).parents[2]
RELEASE = "b686fe1"


def check_out(folder):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "code").mkdir()
    (folder / "equiv").rename(folder / "code/equiv")  # So that the current folder decides nothing.


def on_both(folder, *words):
    """The command with this tree's code, and with the release's. Each has a cache of its own."""
    return [
        command(*words, f"-ocache_dir={folder / name}", cwd=folder, env=os.environ | {"PYTHONPATH": str(code)})
        for name, code in (("now", ROOT), ("then", folder / "code"))
    ]
