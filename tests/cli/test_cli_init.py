import shutil
from pathlib import Path

import pytest
import torch
import yaml
from init_models import Opaque, StackedLSTM

from equiv.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("init_models.py"), tmp_path / "net.py")
    monkeypatch.chdir(tmp_path)


def written(model, *flags):
    assert main(["init", model, "-o", "m.case.yaml", *flags]) == 0
    return yaml.safe_load(Path("m.case.yaml").read_text("utf-8"))


def shapes(tensors):
    return {name: tensor.get("shape") for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("model", "inputs", "state"),
    [
        ("StackedLSTM", {"frames": [1, "time", 5]}, {"h": [2, 1, 12], "c": [2, 1, 12]}),
        ("TwoCaches", {"x": [1, 16, "time"]}, {"a": [1, 16, 2], "b": [1, 16, 8]}),
        ("Attention", {"x": [1, "time", 8], "offset": [1]}, {"k_cache": [1, 2, 1, 4], "v_cache": [1, 2, 1, 4]}),
        ("Cell", {"x": [1, 5]}, {"h": [1, 7]}),
        ("Subsampling", {"x": [1, "time", 6], "lengths": [1]}, {}),
    ],
)
def test_shapes_and_state(model, inputs, state):
    case = written(f"net.py:{model}")
    assert (shapes(case["inputs"]), shapes(case.get("state", {}))) == (inputs, state)


def test_nested_state_gets_a_function():
    case = written("net.py:PairedState")
    assert (case["inputs"]["x"]["shape"], case["state"]) == (["time", 1, 5], "m_state.py:initial_state")
    assert "(torch.zeros((1, 1, 6)), torch.zeros((1, 1, 6)))" in Path("m_state.py").read_text()


def test_the_models_own_state_and_vocabulary():
    case = written("net.py:OwnState")
    assert (case["state"], case["sizes"]) == ("init_state", {"batch_size": 1})
    assert case["inputs"] == {"tokens": {"shape": [1, "time"], "dtype": "int64", "range": [0, 50]}}


def test_settings_avoid_the_converters_known_limits():
    assert written("net.py:StackedLSTM")["backends"]["onnxruntime"] == {"exporter": "torchscript"}
    assert written("net.py:Cell", "--force")["backends"] == {"onnxruntime": None}
    assert list(written("net.py:Attending", "--force")["schedules"]) == ["steady"]


def test_hidden_state_is_reset():
    assert written("net.py:Hidden")["model"]["reset"] == "reset_states"


def test_only_chunks_that_the_model_takes_are_scheduled():
    assert written("net.py:Subsampling", "--chunk", "8")["schedules"]["ragged"] == {"chunks": [8, 24, 8, 16]}


def test_flags_give_what_cannot_be_learned():
    flags = ["--input", "x=1,time,3", "--input", "gain={constant: 0.5}", "--state", "level=[1, 1, 3]"]
    case = written("net.py:NoLayers", *flags)
    assert case["inputs"] == {"x": {"shape": [1, "time", 3]}, "gain": {"constant": 0.5}}
    assert case["state"] == {"level": {"shape": [1, 1, 3]}}


def test_arguments_and_weights():
    torch.save(StackedLSTM(9).state_dict(), "my weights.pt")
    case = written("net.py:StackedLSTM", "--arg", "hidden=9", "--weights", "my weights.pt")
    assert case["model"] == {"factory": "net.py:StackedLSTM", "args": {"hidden": 9}, "weights": "my weights.pt"}
    assert case["state"]["h"]["shape"] == [2, 1, 9]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_file():
    torch.jit.script(torch.nn.Linear(3, 2)).save("linear.pt")
    assert written("linear.pt", "--input", "input=1,time,3")["model"] == {"file": "linear.pt"}


def test_nothing_is_overwritten_unless_forced(capsys):
    Path("m_state.py").write_text("mine")
    assert main(["init", "net.py:PairedState", "-o", "m.case.yaml"]) == 1
    assert "m_state.py already exists" in capsys.readouterr().err
    assert (Path("m_state.py").read_text(), Path("m.case.yaml").exists()) == ("mine", False)
    written("net.py:PairedState", "--force")
    assert main(["init", "net.py:Cell", "-o", "m.case.yaml"]) == 1
    assert "PairedState" in Path("m.case.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("net.py", "expected 'file.py:name'"),
        ("nett.py:Cell", "Did you mean 'net.py'?"),
        ("net.py:Cel", "Did you mean 'Cell'?"),
        ("net.py:NoLayers", "no layer tells the shape of 'x'"),
        ("net.py:NoLayers --input x=1,time,3", "'gain' is no tensor"),
        ("net.py:Cell --input 1,5", "start with the argument's name"),
        ("net.py:Cell --input x=1,-5", "expected a size"),
        ("net.py:Cell --input x=1,5:real", "float32"),
        ("net.py:Cell --input x={", "not a YAML value"),
        ("net.py:Cell --input x=batch,5", "'batch' has no size"),
        ("net.py:Cell --input xx=1,5", "Did you mean 'x'?"),
        ("net.py:Cell --input x=1,4", "self.cell(x, h)"),
        ("net.py:Cell --state x=1,5", "'x' cannot be state"),
        ("net.py:Cell --arg size=3", "unexpected keyword argument 'size'"),
        ("net.py:Cell --chunk 0", "chunk"),
        ("net.py:Cell -o cell.yaml", "end its name with .case.yaml"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(capsys, arguments, complaint):
    assert main(["init", *arguments.split()]) == 1
    assert complaint in capsys.readouterr().err
    assert not list(Path().rglob("*.yaml"))


def test_a_case_that_does_not_pass_is_not_called_working(capsys):
    assert main(["init", "net.py:OnlyNaN"]) == 1
    assert "does not pass until you edit it" in capsys.readouterr().err


def test_from_a_model_to_a_green_run(pytester):
    shutil.copy(Path(__file__).with_name("init_models.py"), pytester.path / "my nét.py")
    pytester.chdir()
    assert main(["init", "my nét.py:StackedLSTM"]) == 0
    flags = ["--equiv-update", "--equiv-backend=onnxruntime", "--equiv-backend=ncnn"]
    outcome = pytester.runpytest_subprocess("cases/stacked_lstm.case.yaml", "-v", *flags)
    assert outcome.ret == 0
    for backend in "onnxruntime", "ncnn":
        assert f"{backend}[ragged] PASSED" in outcome.stdout.str()


def test_none_state_of_the_video_model_from_the_frames_shape():
    case = written(f"{Path(__file__).parents[2] / 'cases/models/matting.py'}:Matting", "--input", "frame=1,3,16,24")
    assert case["inputs"] == {"frame": {"shape": [1, 3, 16, 24]}}
    assert (case["state"], case["outputs"]) == ({"r1": None, "r2": None, "r3": None}, ["y0", "y1"])


def test_nested_none_state_in_a_returned_dict():
    case = written("net.py:StartsUnset")
    assert (list(case["inputs"]), case["state"], case["outputs"]) == (["x"], {"memory": None}, ["y"])


def test_keyword_arguments_and_the_keys_of_the_result():
    case = written("net.py:Tagging")
    ranges = {name: tensor["range"] for name, tensor in case["inputs"].items()}
    assert ranges == {"input_ids": [0, 30], "token_type_ids": [0, 2], "attention_mask": [0, 2]}
    assert case["outputs"] == ["hidden", "pooled"]
    assert min(case["schedules"]["ragged"]["chunks"]) == 16, "the random mask could hide all of a shorter chunk"


@pytest.mark.filterwarnings("ignore")
def test_shapes_come_from_an_onnx_file():
    example = torch.zeros(1, 4, 11), torch.zeros(3), torch.zeros(13)
    names = {"input_names": ["input.1", "a", "b"], "output_names": ["sum", "twice"]}
    torch.onnx.export(Opaque(), example, "m.onnx", dynamo=False, dynamic_axes={"input.1": [0, 1]}, **names)
    case = written("net.py:Opaque", "--onnx", "m.onnx", "--input", "b=13")
    assert shapes(case["inputs"]) == {"x": ["batch", "time", 11], "a": [3], "b": [13]}
    case = written("m.onnx", "--force", "--input", "b=13")
    assert shapes(case["inputs"]) == {"input.1": [1, "time", 11], "a": [3], "b": [13]}
    assert (case["outputs"], list(case["backends"])) == (["sum", "twice"], ["onnxruntime", "ncnn"])
    torch.onnx.export(torch.nn.Embedding(50, 2), (torch.tensor([[1]]),), "m.onnx", dynamo=False, input_names=["ids"])
    assert written("m.onnx", "--force")["inputs"] == {"ids": {"shape": [1, 1], "dtype": "int64", "range": [0, 50]}}
