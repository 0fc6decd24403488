"""List the goldens that no case uses, and remove them if told to."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import pytest

from equiv import golden
from equiv.case import relative_name
from equiv.records.errors import EquivError
from equiv.report.wording import count, printable


class _Settings:
    """A pytest plugin that reads the project's settings as a test run would, and then ends the run."""

    root: Path
    golden: Path

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        self.root = config.rootpath
        flag = config.getoption("equiv_golden")  # From `addopts`.
        self.golden = Path(flag).absolute() if flag else self.root / config.getini("equiv_golden")
        return pytest.ExitCode.OK


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="remove them")
    parser.add_argument("--golden", type=Path, metavar="DIR", help="the goldens' folder (default: as in pytest)")


def run(options: Namespace) -> None:
    settings = _Settings()
    if pytest.main(["--capture=no"], plugins=[settings]) != pytest.ExitCode.OK:
        raise EquivError("pytest cannot read this project's settings; mend what it reports above.")
    folder = options.golden.absolute() if options.golden else settings.golden
    if options.golden and not folder.is_dir():
        raise EquivError(f"there is no folder {options.golden}.")
    unused = golden.unused(settings.root, folder)
    for path in unused:
        print(printable(relative_name(path, settings.root)))
        if options.delete:
            _remove(path, folder)
    found = count(len(unused), "unused golden")
    if not unused:
        print(f"No unused goldens in {printable(relative_name(folder, settings.root))}.")
    else:
        print(f"Removed {found}." if options.delete else f"Found {found}. To remove, add --delete.")


def _remove(path: Path, folder: Path) -> None:
    path.unlink()
    for parent in path.parents:
        if folder not in parent.parents or any(parent.iterdir()):
            break
        parent.rmdir()
