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
        from equiv.workers import TORCH_IMPORTS, prepare

        prepare(TORCH_IMPORTS)  # They go on while collection does.
    from equiv.plugin.items import CaseFile

    return CaseFile.from_parent(parent, path=file_path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    vars(report).update(getattr(collector, "equiv_fields", {}))
    if backends := getattr(report, "equiv_backends", None):
        # xdist's controller hears of a collection only if it fails, or by way of this.
        getattr(collector.config, "workeroutput", {}).setdefault("equiv_backends", []).extend(backends)
    return report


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
        self._bad_case_files = 0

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
        if hasattr(report, "equiv_line"):
            self._bad_case_files += 1
            self._record().add_unreadable(report)
        self._note_backends(getattr(report, "equiv_backends", []))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._note_backends(getattr(node, "workeroutput", {}).get("equiv_backends", []))

    def _note_backends(self, names: list[str]) -> None:
        if names and options.value(self._config, "backend"):  # A misspelt one may leave no item to record.
            self._record().add_backends(names)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # A bad case file fails the run, but need not keep the others from running. Any other error stops it as usual.
        if 0 < self._bad_case_files == session.testsfailed:
            self._config.option.continue_on_collection_errors = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid.partition("::")[0].lower().endswith(SUFFIXES) or hasattr(report, "equiv_result"):
            self._record().add(report)
