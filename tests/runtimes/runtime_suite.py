"""What is asked of OpenVINO, ExecuTorch and LiteRT beyond the contract. Each runs in its own tox environment."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import torch
from models import Conv

import equiv
from equiv.backends.registry import backend_class
from equiv.testing import BackendContract

CORPUS = Path(__file__).parents[1] / "corpus"
CONV = """
    model: models.py:Conv
    inputs: {x: {shape: [1, 3, time]}}
    state: {cache: {shape: [1, 3, 2]}}
    outputs: y
    schedules: {s: {chunk: 4, steps: 3}}
    backends:
      it: {use: %s, %s}
"""
# Every Python that starts with this on its path notes any use of the network, and refuses it.
WATCHER = """
    import os
    import sys


    def watch(event, arguments):
        if event == "socket.getaddrinfo" or event == "socket.connect" and isinstance(arguments[1], tuple):
            with open(os.environ["NETWORK_LOG"], "a") as log:
                print(event, arguments, file=log)
            raise OSError("no network")


    sys.addaudithook(watch)
"""


def conv_and_example():
    """With the weights that a case's seed gives it."""
    torch.manual_seed(0)
    return Conv().eval(), (torch.ones(1, 3, 4), torch.ones(1, 3, 2))


class RuntimeSuite(BackendContract):
    ready_made: str
    """The options that pair the file of `write_as_the_vendor_says`."""

    def write_as_the_vendor_says(self, module, example, folder):
        raise NotImplementedError

    def conv_case(self, options=""):
        return CONV % (self.backend, options)

    def test_a_ready_made_file_carries_its_state_here_and_on_a_device(self, check_text, tmp_path):
        self.write_as_the_vendor_says(*conv_and_example(), tmp_path)
        result = check_text(self.conv_case(self.ready_made), "it")
        assert result.passed, result.message
        assert [tensor.name for tensor in result.tensors] == ["y", "cache"]
        assert check_text(self.conv_case(self.ready_made) + "    seed: 1", "it").verdict == "mismatch"

        devices = {"board": shlex.quote(sys.executable)}
        there = check_text(self.conv_case(f"{self.ready_made}, device: board"), "it", devices=devices)
        assert (there.verdict, there.device) == ("pass", "board"), there.message

    def test_the_unoptimised_form_passes(self):
        self.assert_passes(self.stream, **backend_class(self.backend).unoptimized)

    def test_nothing_is_sent_and_nothing_is_left_outside_the_project(self, project, tmp_path, monkeypatch):
        home, temporary, log = tmp_path / "home", tmp_path / "temporary", tmp_path / "network.log"
        home.mkdir()
        temporary.mkdir()
        watcher = project.write("watcher/sitecustomize.py", WATCHER)
        for name in "CI", "OPENVINO_TELEMETRY_OPTOUT", "XDG_CACHE_HOME":  # Telemetry keeps quiet under CI.
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HOME": home, "TMPDIR": temporary, "NETWORK_LOG": log}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("PYTHONPATH", str(watcher.parent), prepend=os.pathsep)
        project.write("conv.case.yaml", self.conv_case())
        project.pytester.runpytest_subprocess("--equiv-update").assert_outcomes(passed=2)
        assert not log.exists(), log.read_text()
        files = [path for folder in (home, temporary) for path in folder.rglob("*") if path.is_file()]
        assert all(path.match("equiv-*.lock") for path in files), files

    def known_fault(self, name, folder, schedule=None):
        """Check a case of tests/corpus/runtimes."""
        shutil.copytree(CORPUS, folder, dirs_exist_ok=True)
        case = equiv.load_case(folder / f"runtimes/{name}.case.yaml", folder)
        return equiv.check(case, self.backend, schedule, reproducers=folder)
