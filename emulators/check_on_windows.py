"""Usage: check_on_windows.py PYTHON [CASE...]

Installs the project into the Windows Python, and checks the example cases there against the committed goldens. Then it
writes a golden. If no case is named, it also tries the search, a diagnosis, xdist and the `equiv` command.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
MODEL = """
import torch


class Net(torch.nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.norm = torch.nn.LayerNorm(4, eps)

    def forward(self, x):
        return self.norm(self.linear(x))
"""
CASE = """
model: net.py:Net
inputs:
  x: {shape: [1, 4]}
backends:
  right: {use: onnxruntime, exporter: torchscript}
  wrong: {use: onnxruntime, exporter: torchscript, model: {factory: net.py:Net, args: [0.1]}}
"""


class Windows:
    def __init__(self, python, folder):
        self.python = Path(python).absolute()
        self.folder = Path(folder)

    def install(self):
        site = self.python.parent / "py/Lib/site-packages"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", site]
        subprocess.run([*pip, ROOT, "silero-vad", "--constraint", ROOT / "constraints.txt"], check=True)

    def run(self, *arguments, expecting=0):
        print("Under Wine: python", *arguments, flush=True)
        if (code := subprocess.run([self.python, *arguments], cwd=self.folder).returncode) != expecting:
            sys.exit(f"It exited with {code}, not {expecting}.")

    def pytest(self, *arguments, expecting=0):
        """The results by item."""
        self.run("-m", "pytest", "-q", *arguments, expecting=expecting)
        results = json.loads((self.folder / "reports/results.json").read_bytes())["results"]
        assert all(result["platform"].startswith("windows") for result in results)
        return {f"{result['backend']}[{result['schedule']}]": result for result in results}


def write_a_golden(windows):
    (windows.folder / "net.py").write_text(MODEL)
    (windows.folder / "net.case.yaml").write_text(CASE)
    windows.pytest("net.case.yaml", "--equiv-update", "--equiv-backend=torch")
    assert (windows.folder / "golden/net/default.safetensors").is_file()


def use_the_other_features(windows):
    results = windows.pytest("net.case.yaml", "--equiv-explore=3", "-k", "right")
    assert results["right[explore]"]["verdict"] == "pass"

    results = windows.pytest("net.case.yaml", "-n", "2", expecting=1)
    assert results["right[default]"]["verdict"] == "pass"
    assert results["wrong[default]"]["diagnosis"]["module"] == "norm"

    equiv = "-c", "import sys; from equiv.cli import main; sys.exit(main())"  # What equiv.exe runs.
    windows.run(*equiv, "init", "net.py:Net", "-o", "first.case.yaml")
    windows.run(*equiv, "report", "reports", "-o", "merged")
    assert (windows.folder / "merged/index.html").is_file()


def main(python, *names):
    with TemporaryDirectory() as folder:
        windows = Windows(python, folder)
        windows.install()
        for part in ("cases", "golden"):
            shutil.copytree(ROOT / part, windows.folder / part, ignore=shutil.ignore_patterns("large"))
        (windows.folder / "pytest.ini").touch()
        files = [f"cases/{name}.case.yaml" for name in names] or ["cases"]
        # The cases' float16 entries are for an ARM device.
        windows.pytest(*files, "-k", "not float16", "--equiv-require=onnxruntime", "--equiv-require=ncnn")
        write_a_golden(windows)
        if not names:
            use_the_other_features(windows)


if __name__ == "__main__":
    main(*sys.argv[1:])
