import shutil
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tabulate import tabulate

from benchmarks.speed.measuring import command, medians, time_and_memory
from benchmarks.speed.peer import polygraphy_agrees
from benchmarks.speed.release import RELEASE, check_out, on_both
from equiv.compare import Comparison
from equiv.compare.limits import Floor
from equiv.records.tensors import Step

HERE = Path(__file__).parent
PYTEST = (sys.executable, "-m", "pytest", "-q")
CONFORMER = """\
model: conformer.py:Conformer
inputs:
  x: {shape: [1, time, 80]}
state: initial
outputs: [y]
schedules:
  steady: {chunk: 16, steps: 100}
backends: [onnxruntime]
"""
LONG = """\
model: conformer.py:Recurrent
inputs:
  x: {shape: [1, time, 80]}
state:
  h: {shape: [1, 1, 128]}
schedules:
  long: {chunk: 8, steps: %d}
backends: [ncnn]
"""


def at_most(work, ours, theirs, yardstick, target, unit="s"):
    ratio = ours / theirs
    return (
        work,
        f"{ours:.3g} {unit}",
        f"{theirs:.3g} {unit} {yardstick}",
        f"{ratio:.2f}x",
        f"<= {target}",
        ratio <= target,
    )


def faster(work, ours, theirs, yardstick, target=None):
    ratio = theirs / ours
    goal = (f">= {target}", ratio >= target) if target else ("", "")
    return work, f"{ours:.3g} s", f"{theirs:.3g} s {yardstick}", f"{ratio:.2f}x as fast", *goal


def case(project):
    (project / "a.case.yaml").write_text(CONFORMER)
    command(*PYTEST, "--equiv-update", cwd=project)()
    scripts = [command(sys.executable, "script.py", mode, cwd=project) for mode in ("plain", "polygraphy", "bare")]
    ours = [command(*PYTEST, *flags, cwd=project) for flags in (["--equiv-no-cache"], [])]
    plain, polygraphy, bare, first, again = medians(5, *scripts, *ours)
    yield faster("rerun", again, plain, "plain script", 2.5)
    yield faster("rerun", again, polygraphy, "script with Polygraphy")
    yield at_most("rerun", again, bare, "imports and inference", 1.3)
    yield at_most("first run", first, plain, "plain script", 1.3)


def compare(_):
    generator = np.random.default_rng(0)
    expected = generator.standard_normal(2**24, np.float32)
    actual = expected + 1e-7 * generator.standard_normal(2**24, np.float32)
    step = Step({}, {"y": expected}, {"float32": {"y": Floor(np.array([4e-6])).pack()}})

    def ours():
        comparison = Comparison({"y": "output"}, {}, "float32", 1)
        comparison.add(step, {"y": actual})
        assert comparison.tensors()[0].passed

    peers = (
        (lambda: np.testing.assert_allclose(actual, expected, atol=4e-6)),
        lambda: polygraphy_agrees([expected], [actual]),
    )
    own, numpy, polygraphy = medians(5, ours, *peers)
    yield faster("16 M floats", own, numpy, "numpy.testing", 8)
    yield faster("16 M floats", own, polygraphy, "Polygraphy")
    tracemalloc.start()
    ours()
    yield at_most("16 M floats, extra memory", tracemalloc.get_traced_memory()[1] / 1e6, 16, "allowed", 1, "MB")
    tracemalloc.stop()


def steps(project):
    (project / "a.case.yaml").write_text(LONG % 10)
    command(*PYTEST, "--equiv-update", cwd=project)()  # Or only the shorter run would pay for the conversion.
    measured = {}
    for count in (1000, 10000):
        (project / "a.case.yaml").write_text(LONG % count)
        for work, flags in (("writing the golden", ["--equiv-update"]), ("checking", [])):
            measured.setdefault(work, []).append(time_and_memory(*PYTEST, *flags, cwd=project))
    for work, (short, long) in measured.items():
        yield at_most(f"10,000 steps, {work}", long[0], short[0], "for 1,000", 11)
        yield at_most(f"10,000 steps, {work}", long[1], short[1], "for 1,000", 1.2, "MB")


def collect(project):
    for folder in ("empty", "many"):
        (project / folder).mkdir()
    for number in range(1000):
        (project / f"many/{number}.case.yaml").write_text(CONFORMER.replace("conformer.py", "../conformer.py"))
    empty = command(*PYTEST, "empty", cwd=project, allowed=(5,))
    without = command(*PYTEST, "empty", "-p", "no:equiv", cwd=project, allowed=(5,))
    many, nothing = medians(7, command(*PYTEST, "many", "--collect-only", cwd=project), empty)
    yield at_most("collecting 1,000 cases", many, nothing, "empty run", 10)
    yield at_most("no case files", *medians(41, empty, without), "without the plugin", 1.05)


def release(project):
    check_out(project / "release")
    both = partial(on_both, project / "release", *PYTEST)
    searched = [f"cases/{name}.case.yaml" for name in ("cached_conv", "lstm", "zipformer_joiner")]
    for run in both("cases"):  # This fills the caches, Python's own among them.
        run()
    yield at_most("cases/, cached", *medians(3, *both("cases")), RELEASE, 1.1)
    search = both(*searched, "--equiv-explore=50", "-k", "explore")
    yield faster("the search on three backends", *medians(3, *search), RELEASE, 1.5)
    yield faster("cases/, uncached", *medians(3, *both("cases", "--equiv-no-cache")), RELEASE, 1.5)


def main():
    benchmarks = {benchmark.__name__: benchmark for benchmark in (case, compare, steps, collect, release)}
    rows = []
    for name in sys.argv[1:] or benchmarks:
        with TemporaryDirectory() as folder:
            for file in ("conformer.py", "script.py", "peer.py"):
                shutil.copy(HERE / file, folder)
            Path(folder, "pytest.ini").touch()
            rows += benchmarks[name](Path(folder))
    print(tabulate(rows, ("work", "ours", "yardstick", "ratio", "target", "met"), "github"))
    return any(met is False for *_, met in rows)


sys.exit(main())
