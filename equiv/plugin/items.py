"""A case file as a collector, with one item for each backend and schedule."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import pytest

from equiv.backends import registry
from equiv.case import EXPLORE, Case, load_case
from equiv.plugin import options
from equiv.plugin.progress import StatusLine
from equiv.records.errors import CaseError
from equiv.records.results import Result

_RUN = pytest.StashKey[str]()


class CaseFile(pytest.File):
    case: Case

    def collect(self) -> Iterator["CaseItem"]:
        try:
            self.case = load_case(self.path, self.config.rootpath)
            registry.validate(self.case)
            self._refuse_twin()
        except CaseError as error:
            # One bad case file fails the run, but need not keep the others from running.
            self.config.option.continue_on_collection_errors = True
            raise self.CollectError(str(error)) from None
        selected = options.backends(self.config, "backend")
        explores = (self.case.explore and self.case.explore.examples) or options.value(self.config, "explore")
        for name, target in self.case.backends.items():
            kind = registry.kind_of(name, target)
            if selected and not {name.lower(), kind} & set(selected):
                continue
            searched = explores and not (kind == "torch" and target.is_plain)
            for schedule in [*self.case.schedules, *([EXPLORE] if searched else [])]:
                yield CaseItem.from_parent(self, name=f"{name}[{schedule}]", backend=name, schedule=schedule)

    def _refuse_twin(self) -> None:
        twin = self.path.with_suffix(".yaml")
        if self.path.suffix == ".yml" and twin.exists():
            raise CaseError(f"{self.case.name}:1: it would share its goldens with {twin.name}; rename one of them")

    def setup(self) -> None:
        from equiv.checking import Checker
        from equiv.isolation.cache import Cache
        from equiv.report import html
        from equiv.trial import Settings, Trial

        config = self.config
        cache = None
        if hasattr(config, "cache"):
            run = getattr(config, "workerinput", {}).get("testrunuid") or config.stash.setdefault(_RUN, uuid4().hex)
            size = int(options.number(config, "cache-size") * 2**30)
            cache = Cache(config.cache.mkdir("equiv"), size, run if options.value(config, "no-cache") else None)
        self.status = StatusLine(config)
        update = config.getoption("equiv_update")
        settings = Settings(
            options.folder(config, "golden"), update, options.number(config, "timeout"), cache, self.status
        )
        self.checker = Checker(
            Trial(self.case, settings),
            diagnose=not options.value(config, "no-diagnosis"),
            examples=options.number(config, "explore", whole=True),
            search_seed=options.number(config, "seed", whole=True, least=0),
            reproducers=options.folder(config, "report") / options.REPRODUCERS,
        )
        self.addfinalizer(self.checker.trial.close)
        if not hasattr(config, "workerinput"):  # An xdist worker has no idle core, and may never get these items.
            mine = (item for item in self.session.items if isinstance(item, CaseItem) and item.parent is self)
            self.checker.warm_up({item.backend for item in mine})
            html.template()  # Compiling it costs nothing now, while the workers start.


class CaseItem(pytest.Item):
    parent: CaseFile

    def __init__(self, *, backend: str, schedule: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backend = backend
        self.schedule = schedule
        self.kind = registry.kind_of(backend, self.parent.case.backends[backend])
        self.equiv_fields: dict[str, str] = {}
        """Goes onto the test report, which is all that reaches xdist's controller."""
        self.add_marker("equiv")

    def runtest(self) -> None:
        from equiv.report import junit, store, terminal

        try:
            result = self.parent.checker.check(self.backend, self.schedule)
        finally:
            self.parent.status.clear()
        result = self._for_this_run(result)
        self.equiv_fields = {"equiv_result": store.dump_result(result), "equiv_kind": self.kind}
        self.user_properties += junit.properties(result)
        if result.verdict == "skipped":
            raise pytest.skip.Exception(result.message, _use_item_location=True)
        if result.verdict == "xfail":
            pytest.xfail(result.message.partition("\n")[0])
        if result.failed:
            pytest.fail(terminal.failure(result), pytrace=False)

    def _for_this_run(self, result: Result) -> Result:
        """Add what depends on the command line."""
        result = replace(result, rerun=self._command(f"::{self.name}"))
        if result.verdict == "skipped" and {self.backend.lower(), self.kind} & set(
            options.backends(self.config, "require")
        ):
            message = f"{self.backend} is required, but cannot run here: {result.message}"
            return replace(result, verdict="error", stage="load", message=message)
        moved = result.verdict == "mismatch" and self.name.startswith("torch[") and "from the golden" in result.message
        if (result.stage == "golden" and "upgrade" not in result.message) or moved:
            lead = "If the change is meant, write the golden again" if moved else "To write it"
            return replace(result, message=f"{result.message}\n{lead}: {self._command('', '--equiv-update')}")
        return result

    def _command(self, selector: str, *flags: str) -> str:
        config, here = self.config, self.config.invocation_params.dir
        path = self.path.relative_to(here).as_posix() if self.path.is_relative_to(here) else str(self.path)
        words = ["pytest", f"./{path}{selector}" if path.startswith(("-", "@")) else path + selector, *flags]
        if config.option.rootdir or not self.path.is_relative_to(here):
            words.append(f"--rootdir={config.rootpath}")
        kept = ["golden", "timeout", *(["explore", "seed"] if self.schedule == EXPLORE else [])]
        words += [f"--equiv-{name}={given}" for name in kept if (given := options.flag(config, name)) is not None]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.name} in {self.parent.case.name}"
