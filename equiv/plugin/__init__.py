"""The pytest plugin. It loads into every run of its environment, so the rest is imported on meeting a case file."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from equiv.plugin import options

if TYPE_CHECKING:
    from equiv.plugin.recorder import Recorder

SUFFIXES = (".case.yaml", ".case.yml")


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    options.validate(config)
    config.addinivalue_line("markers", "equiv: an item of a case file")
    if not hasattr(config, "workerinput"):  # Results travel on reports, and only xdist's controller writes them.
        config.pluginmanager.register(_Lookout(config))


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    # Reproducers fail by design, and run only when they or the report folder are named.
    if collection_path.name != options.REPRODUCERS or collection_path.parent != options.folder(config, "report"):
        return None
    named = (config.invocation_params.dir / argument for argument in config.args)
    return None if collection_path.parent in named else True


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.lower().endswith(SUFFIXES):
        return None
    if not parent.config.option.collectonly:
        from equiv.isolation.workers import reference_worker

        reference_worker()  # It imports torch while collection goes on.
    from equiv.plugin.items import CaseFile

    return CaseFile.from_parent(parent, path=file_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call":
        vars(report).update(getattr(item, "equiv_fields", {}))
    return report


class _Lookout:
    """Brings in the recorder once there is something to record."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._recorder: Recorder | None = None

    def _record(self) -> "Recorder":
        if self._recorder is None:
            from equiv.plugin.recorder import Recorder

            self._recorder = Recorder(self._config)
            self._config.pluginmanager.register(self._recorder)
        return self._recorder

    def pytest_sessionstart(self) -> None:
        if options.value(self._config, "require") or options.flag(self._config, "backend"):
            self._record()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and report.nodeid.lower().endswith(SUFFIXES):
            self._record().add_unreadable(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid.partition("::")[0].lower().endswith(SUFFIXES) or hasattr(report, "equiv_result"):
            self._record().add(report)
