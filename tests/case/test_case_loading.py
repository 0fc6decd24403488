import re
import subprocess
import sys
from textwrap import dedent

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from equiv import Case, CaseError, load_case
from equiv.backends import registry

CLEAN = """\
model: models.py:Conv
inputs:
  x: {shape: [1, 3, time], dtype: float32}
state:
  cache: {shape: [1, 3, 2]}
outputs: [y]
schedules:
  steady: {chunk: 16, steps: 10, edge: repeat}
backends:
  onnxruntime: {exporter: torchscript}
tolerance:
  y: {atol: 0.00001}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "models.py").touch()

    def load(content):
        (tmp_path / "a.case.yaml").write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        case = load_case(tmp_path / "a.case.yaml", tmp_path)
        registry.validate(case)
        return case

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.00001", "1e-5"),
        CLEAN.replace("0.00001", "1E-05"),
        CLEAN.replace("steps: 10", "steps: 010"),
        CLEAN.replace("steps: 10", "steps: '10'"),
        CLEAN.replace("model:", "Model:").replace("shape", "SHAPE").replace("time", "Time").replace("float", "Float"),
        CLEAN.replace("repeat", "Repeat").replace("onnxruntime", "ONNXRuntime").replace("exporter", "Exporter"),
        CLEAN.replace("float32", "torch.float"),
        CLEAN.replace("[y]", "y"),
        CLEAN.replace("models.py", ".\\models.py"),
        "---\n" + CLEAN.replace("{chunk: 16,", "{<<: {chunk: 16},") + "...\n",
    ],
)
def test_a_file_as_people_save_it_means_the_same(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("schedules:", "shedules:", ":7: shedules: unknown key. Did you mean 'schedules'?"),
        ("cache: {shape", "cache: {shap", ":5: state.cache.shap: unknown key. Did you mean 'shape'?"),
        ("float32", "flaot32", ":3: inputs.x.dtype: 'flaot32' is not allowed. Did you mean 'float32'?"),
        ("onnxruntime", "onxruntime", ":10: backends.onxruntime: there is no backend 'onxruntime'. Did you mean"),
        ("exporter", "exportr", ":10: backends.onnxruntime.exportr: unknown key. Did you mean 'exporter'?"),
        ("exporter: torchscript", "xfial: no", "xfial: unknown key. Did you mean 'xfail'?"),
        ("torchscript", "torchscrpt", ":10: backends.onnxruntime.exporter: 'torchscrpt' is not allowed. Did you"),
        ("exporter: torchscript", "precision: bfloat16", "precision: onnxruntime cannot run in bfloat16"),
        ("exporter: torchscript", "xfail: {reason: r, stage: golden}", "xfail.stage: 'golden' is not allowed"),
        ("exporter: torchscript", "xfail: {reason: r, schedules: stedy}", "Did you mean 'steady'?"),
        ("atol", "atl", ":12: tolerance.y.atl: unknown key. Did you mean 'atol'?"),
        ("0.00001", "-1", ":12: tolerance.y.atol: expected greater than or equal to 0"),
        ("models.py", "modles.py", "Did you mean 'models.py'?"),
        ("models.py:Conv", "models.py", ":1: model.factory: expected 'file.py:name'"),
        ("models.py", "'${NO_SUCH}/models.py", "not valid YAML"),
        ("models.py", "${NO_SUCH}/models.py", "the environment variable NO_SUCH is not set"),
        ("models.py", "pkg://no_such/models.py", "the package 'no_such' is not installed"),
        ("time", "tiem", ":3: inputs.x.shape: 'tiem' has no size"),
        ("3, time", "-1, time", ":3: inputs.x.shape.1: expected a size of 0 or more"),
        ("3, time", "3, 16", ":8: schedules.steady.chunk: no input has a 'time' axis"),
        ("3, time", "99999999, time", "the limit is 268,435,456"),
        ("float32", "int64", ":3: inputs.x: random integers need a 'range"),
        ("dtype: float32", "dtype: uint8, range: [0, 300]", "these ends do not fit uint8"),
        ("dtype: float32", "range: [1, 1]", "low must be less than high"),
        ("dtype: float32", "range: [0, 1], constant: 1", "'constant' and 'range' are each a source"),
        ("chunk: 16", "chunk: true", "chunk: expected a number, not true or false"),
        ("chunk: 16", "chunk:16", "Put a space after the colon."),
        ("chunk: 16, ", "", ":8: schedules.steady: add 'chunk' or 'chunks'"),
        ("steps: 10, ", "", ":8: schedules.steady: add 'steps'"),
        ("steps: 10", "steps: 10000000000", "less than or equal to 1000000"),
        ("steady", "explore", ":8: schedules.explore: this name is reserved"),
        ("steady", "a::b", "use a name of 1 to 70 bytes"),
        ("model: ", "model:\xa0", "no-break space"),
        ("model: ", "```yaml\nmodel: ", "remove the Markdown fence"),
        (CLEAN, "# Nothing yet.", "the file is empty"),
        ("[y]", "[y, cache]", ":6: outputs.1: 'cache' is already state"),
        ("outputs: [y]", "outputs: [y]\noutputs: [z]", ":7: outputs: this key appears twice"),
        ("  cache", "\tcache", ":5: not valid YAML: found character that cannot start any token"),
        ("  y: {atol", "  *.y: {atol", "put quotes around a value that starts with *"),
        ("models.py:Conv", "!!python/object/apply:os.getcwd []", ":1: not valid YAML"),
        ("[y]", "[" * 50 + "]" * 50, ":6: nesting is limited to 32 levels"),
        ("[y]", "[" * 500_000, "nesting is limited to 32 levels"),
        ("[y]", "&loop [*loop]", ":6: *loop needs a finished &anchor"),
        ("[y]", "[y] #" + "x" * 10**6, "limited to 1,000,000 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(load, old, new, message):
    assert old in CLEAN
    with pytest.raises(CaseError, match=r"^a\.case\.yaml:\d+: ") as raised:
        load(CLEAN.replace(old, new))
    assert message in str(raised.value)


def test_text_that_is_not_unicode_is_named(load):
    with pytest.raises(CaseError, match=r":13: not readable as text .* save the file as UTF-8"):
        load((CLEAN + "# caf\xe9 noir\n").encode("cp1252"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_aliases_that_multiply_are_refused_under_a_memory_cap(tmp_path):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 30)]
    (tmp_path / "a.case.yaml").write_text("\n".join(["a0: &a0 x", *levels]))
    cap = "import resource; from equiv import load_case; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
    done = subprocess.run(
        [sys.executable, "-c", f"{cap}; load_case('a.case.yaml')"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "a.case.yaml:7: the limit is 200,000 values" in done.stderr


def test_defaults(load):
    case = load("{model: models.py:Gain, inputs: {x: {shape: [time]}}}")
    assert list(case.backends) == ["torch", "onnxruntime", "ncnn", "coreml", "coreml-mil"]
    assert {name: (s.steps, s.chunk) for name, s in case.schedules.items()} == {"default": (3, 16)}
    assert list(load(CLEAN).backends) == ["torch", "onnxruntime"]


def test_variables_and_packages_in_paths(load, tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", str(tmp_path))
    case = load("""
        model:
          factory: ${WHERE}/models.py:Gain
          weights: pkg://silero_vad/data/silero_vad_16k.safetensors
        inputs: {x: {shape: [1]}}
    """)
    assert case.model.factory.source == tmp_path / "models.py"
    assert case.model.weights.parts[-3:] == ("silero_vad", "data", "silero_vad_16k.safetensors")


TOKENS = re.findall(r"\w+|\s+|.", CLEAN)
WORDS = "null true -1 0 1e999 .nan [] {} << state from file values constant range host whole explore sizes use seen"
JUNK = st.sampled_from([*"[]{}:,&*!|>#'\"\n\t?-~\0é", *WORDS.split(), "", "9" * 60, "!!int ", "!!set "])


@settings(max_examples=600, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.integers(0, len(TOKENS) - 1), JUNK | st.sampled_from(TOKENS), min_size=1, max_size=3))
def test_a_mangled_file_gives_a_case_or_a_located_message(load, changes):
    try:
        answer = load("".join(changes.get(index, token) for index, token in enumerate(TOKENS)).encode())
    except CaseError as error:
        answer = str(error)
    assert isinstance(answer, Case) or re.match(r"a\.case\.yaml:\d+: \S", answer)
