"""Mistakes that people make when they ship these models are caught by the example cases."""

import shutil
from pathlib import Path

import pytest
import yaml

import equiv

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
        content["backends"] = {backend: (content.get("backends", {}).get(backend) or {}) | (options or {})}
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
    assert 0 < bad["h"] < 10
    assert 0 < bad["c"] < 10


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
