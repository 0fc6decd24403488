"""Show which backends can run here, and how to get the rest."""

from argparse import ArgumentParser, Namespace

from equiv.backends import registry
from equiv.records.errors import EquivError
from equiv.report.terminal import table
from equiv.report.wording import one_line


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "A package adds a backend through the entry point group 'equiv.backends'."


def run(_options: Namespace) -> None:
    names = sorted(registry.installed(), key=lambda name: (name != "torch", name))
    print(table(["backend", "status", "details"], [[one_line(name), *_status(name)] for name in names]))


def _status(name: str) -> tuple[str, str]:
    try:
        backend = registry.backend_class(name)
    except EquivError as error:
        return "broken", one_line(str(error))
    if reason := backend.unavailable():
        return "unavailable", one_line(reason)
    if reason := backend.missing_converter():
        return "ready-made only", one_line(reason)
    installed = registry.versions((*backend.packages, *backend.converter_packages))
    versions = ", ".join(map(" ".join, installed.items()))
    return "available", "\n".join(filter(None, [backend.runtime, versions, ", ".join(backend.precisions)]))
