"""Follows the tutorial block by block, as its reader would."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from equiv import cli

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
NUMBER = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?|\de-\d+|\d+%|\[\d+(, \d+)+\]")


def plain(line):
    """Without what differs between CPUs: measured figures, the worst element's index, and so the columns' widths."""
    return " ".join(NUMBER.sub("N", line).split())


def assert_quotes(quote, output):
    """Each line of the quote starts a line of the output, in order. Three dots stand for whatever is left out."""
    lines = iter(map(plain, output.splitlines()))
    for wanted in (plain(line).removesuffix("...") for line in quote.splitlines()):
        assert not wanted or any(line.startswith(wanted) for line in lines), f"{wanted}\nis not in:\n{output}"


def apply(diff, project):
    header, *lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line[0] != "+")
    new = "".join(line[1:] for line in lines if line[0] != "-")
    project.edit(header.removeprefix("---").strip(), old, new)


def run(command, project, capsys):
    program, *arguments = shlex.split(command)
    if program == "pytest":
        return project.pytester.runpytest_inprocess(*arguments).stdout.str()
    if program == "equiv":
        assert cli.main(arguments) == 0
        return capsys.readouterr().out
    return subprocess.check_output(command, shell=True, text=True)


def test_the_tutorial_does_what_it_says(project, capsys):
    for command in "git init", "git config user.name test", "git config user.email test@example.com":
        run(command, project, capsys)
    output = ""
    for kind, text in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S):
        if kind == "python":
            name, _, code = text.partition("\n")
            project.write(name.removeprefix("# "), code)
        elif kind == "diff":
            apply(text, project)
        elif kind == "sh":
            output = "".join(run(command, project, capsys) for command in text.splitlines())
        else:
            assert_quotes(text, output)

    changed = run("git diff --name-only", project, capsys).split()
    assert changed == [*(f"golden/cases/detector/{name}.safetensors" for name in ("ragged", "steady")), "model.py"]
