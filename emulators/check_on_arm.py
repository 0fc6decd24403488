"""Usage: check_on_arm.py PYTHON [CASE...]

Checks the example cases with their ONNX Runtime and ncnn entries moved to a device, in float32 and in float16.
A case that has something to say about float16 has its own entry, named as `ncnn-float16`.
This works on a copy with goldens of its own, as most committed ones have no floors for float16.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from equiv.case import document

ROOT = Path(__file__).parents[1]
RUNTIMES = ("onnxruntime", "ncnn")


def on_the_device(backends):
    moved = {}
    for name, options in backends.items():
        options = {"use": name, **(options or {}), "device": "arm"}
        if options["use"] in RUNTIMES:
            moved[name] = options
            # A ready-made file has the precision that it was made in.
            if not options.keys() & {"artifact", "precision"}:
                moved.setdefault(f"{name}-float16", options | {"precision": "float16"})
    return moved


def main(python, *names):
    with TemporaryDirectory() as folder:
        cases = shutil.copytree(ROOT / "cases", Path(folder, "cases"))
        files = [cases / f"{name}.case.yaml" for name in names] or sorted(cases.glob("*.case.yaml"))
        for file in files:
            case = document.load(file.read_bytes())
            backends = case.get("backends", RUNTIMES)
            case["backends"] = on_the_device(backends if isinstance(backends, dict) else dict.fromkeys(backends))
            file.write_text(document.dump(case, 120), encoding="utf-8")
        Path(folder, "pytest.ini").touch()
        flags = [
            "--equiv-update",
            f"--equiv-device=arm={shlex.quote(str(Path(python).absolute()))}",
            f"--equiv-report={ROOT / 'reports/arm'}",
            f"--override-ini=cache_dir={ROOT / '.pytest_cache/arm'}",
        ]
        return subprocess.run([sys.executable, "-m", "pytest", *files, *flags], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
