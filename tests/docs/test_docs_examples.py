import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from docs_reader import PAGES, ROOT, Reader, blocks_of, files_of

pytestmark = pytest.mark.slow

TOY = "docs/internals/writing-a-backend.md"
WITH_OWN_TEST = "README.md", "docs/tutorial.md", TOY


@pytest.fixture
def reader(project, capsys, monkeypatch, tmp_path):
    for folder in "cases/models", "cases/data":
        shutil.copytree(ROOT / folder, project.path / folder)
    ssh = tmp_path / "ssh"  # `ssh HOST python3` starts this Python.
    ssh.write_text(f'#!/bin/sh\nshift 2\nexec "{sys.executable}" "$@"\n', encoding="utf-8")
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([os.fspath(tmp_path), os.environ["PATH"]]))
    return Reader(project, capsys)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page) and page not in WITH_OWN_TEST])
def test_a_page_does_what_it_says(reader, page):
    reader.follow(blocks_of(page))
    has_commands = any(kind == "sh" for kind, _ in blocks_of(page))
    if not has_commands and any(not (ROOT / name).exists() for name in files_of(page)):
        assert " passed" in reader.run("pytest --equiv-update")


def test_the_readme_gets_a_model_checked(reader, project, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    install = re.compile(r"^pip install '\S*pytest-equiv\[(\w+)\]'.*\n", re.M)
    assert install.search(PAGES["README.md"])[1] in extras
    project.write("model.py", "import torch\n\ndef MyModel():\n    return torch.nn.Linear(4, 2)")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--equiv-backend=ncnn")  # The others take long, and have their own tests.
    reader.follow([(kind, install.sub("", text)) for kind, text in blocks_of("README.md")])


def test_whisper_passes_as_the_readme_and_the_guide_show_it(reader, project):
    (name,) = (name for name in files_of("README.md") if name.endswith(".case.yaml"))
    project.write(name, files_of("README.md")[name])
    assert "6 checks passed" in reader.run(f"pytest {name} --equiv-update")


def test_the_toy_backend_is_discovered_and_passes_the_contract(project, monkeypatch, tmp_path):
    assert len(files_of(TOY)) == len(blocks_of(TOY))
    for name, text in files_of(TOY).items():
        project.write(name, text)
    install = ["pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path, project.path]
    subprocess.run([sys.executable, "-m", *install], check=True)
    (project.path / "equiv_exported.py").unlink()
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    project.write(
        "a.case.yaml", "{model: models.py:Gain, inputs: {x: {shape: [2]}}, backends: {exported: {decompose: true}}}"
    )
    # One is skipped, as the toy has no keep_float32.
    project.pytester.runpytest_subprocess("--equiv-update").assert_outcomes(passed=9, skipped=1)
