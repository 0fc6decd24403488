"""Mistakes that people make when they ship these models are caught by the example cases."""

import shutil
from pathlib import Path

import onnx
import pytest
import yaml

import equiv

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FAULTY = "models/faulty_models.py"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = shutil.copytree(HERE.parents[1] / "cases", tmp_path_factory.mktemp("examples") / "cases")
    shutil.copy(HERE / "faulty_models.py", folder / FAULTY)
    return folder


@pytest.fixture
def check(cases, request):
    """Check an example case after replacing some of its keys, and some options of one backend."""

    def run(name, backend, schedule, options=None, **keys):
        content = yaml.safe_load((cases / f"{name}.case.yaml").read_text()) | keys
        entries = content["backends"] if isinstance(content["backends"], dict) else {}
        content["backends"] = {backend: (entries.get(backend) or {}) | (options or {})}
        path = cases / f"{request.node.originalname}.case.yaml"
        path.write_text(yaml.safe_dump(content, sort_keys=False))
        return equiv.check(equiv.load_case(path), backend, schedule)

    return run


def first_bad_steps(result):
    assert result.verdict == "mismatch", result.message
    return {tensor.name: tensor.first_bad_step for tensor in result.tensors if not tensor.passed}


@pytest.mark.parametrize("schedule", ["speech", "silence"])
def test_silero_state_rounded_to_fp16(check, schedule):
    variant = {"factory": f"{FAULTY}:SileroWithHalfState", "weights": "reference"}
    result = check("silero_vad", "onnxruntime", schedule, {"model": variant, "exporter": "torchscript"})
    bad = first_bad_steps(result)
    assert {"h", "c"} <= bad.keys()
    assert 0 < min(bad.values()) < 20  # Which of the two crosses its limit at which step varies with the processor.


def test_silero_onnx_file_fed_without_context(check):
    result = check("silero_vendor", "onnxruntime", "speech", {"left": 0})
    assert first_bad_steps(result).keys() == {"speech"}


def test_zipformer_key_cache_never_carried(check):
    variant = {"factory": f"{FAULTY}:ZipformerWithoutKeyCache", "weights": "reference"}
    short = {"short": {"chunk": 32, "right": 7, "steps": 3}}
    bad = first_bad_steps(check("zipformer_encoder", "ncnn", "short", {"model": variant}, schedules=short))
    assert {name for name, step in bad.items() if step == 0} == {f"state.{index}" for index in range(10, 15)}
    assert bad["out"] == 1


def test_decoder_positions_restart_in_the_shipped_model(check):
    options = {"model": f"{FAULTY}:TranslatorWithRestartingPositions", "exporter": "torchscript"}
    assert first_bad_steps(check("beam_decoder", "onnxruntime", "search", options))["candidates"] == 1


@pytest.mark.parametrize(
    ("model", "failing"),
    [("models/translator.py:Translator", []), (f"{FAULTY}:TranslatorWithRestartingPositions", ["whole"])],
)
def test_decoder_positions_restart_in_the_reference_too(check, model, failing):
    given_sentences = {
        "tokens": {"shape": [12, "time"], "dtype": "int64", "range": [1, 100]},
        "positions": {"shape": ["time"], "dtype": "int64", "from": "positions"},
        "parents": {"shape": [12], "dtype": "int64", "values": list(range(12))},
        "scores": {"shape": [12], "constant": 0},
    }
    result = check("beam_decoder", "torch", "search", model=model, inputs=given_sentences, host=None, whole=True)
    assert result.verdict == ("mismatch" if failing else "pass"), result.message
    assert [tensor.role for tensor in result.tensors if not tensor.passed] == failing


def test_tdnn_lstm_recurrence_reads_the_last_frame(check):
    result = check("tdnn_lstm", "ncnn", "ragged", {"model": f"{FAULTY}:TdnnLstmReadingLastFrame"})
    assert first_bad_steps(result) == {"log_probs": 0, "state.r": 0, "state.c": 0}


def test_one_weight_of_sileros_onnx_file_is_ten_percent_off(tmp_path):
    case = equiv.load_case(HERE.parents[1] / "cases/silero_onnx.case.yaml", HERE.parents[1])
    model = onnx.load(case.model.file)
    tensor = next(t for t in stored_tensors(model.graph) if list(t.dims) == [64, 128, 3])
    weights = onnx.numpy_helper.to_array(tensor).copy()
    weights[5, 7, 1] *= 1.1
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, tmp_path / "off.onnx")
    off = case.model_copy(
        update={"backends": case.backends | {"onnxruntime": equiv.Target(artifact=tmp_path / "off.onnx")}}
    )
    result = equiv.check(off, "onnxruntime", golden=HERE.parents[1] / "golden")
    assert first_bad_steps(result).keys() == {"output", "state"}
    assert result.diagnosis.cause == "weights"


def stored_tensors(graph):
    """Those of the branch for 16 kHz come first."""
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name != "else_branch":
            yield from (attribute.t, *stored_tensors(attribute.g))


def test_matting_state_never_carried(check):
    bad = first_bad_steps(check("matting", "ncnn", "clip", {"model": f"{FAULTY}:MattingWithoutDeepestState"}))
    assert (bad["r3"], bad["foreground"], bad["alpha"]) == (0, 1, 1)
