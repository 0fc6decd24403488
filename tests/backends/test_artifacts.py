import os
import shutil
import subprocess

import onnx
import pnnx
import pytest
import torch
from models import Conv, TimeMajorConv

CASE = """
    model: models.py:Conv
    inputs: {x: {shape: [1, 3, time]}}
    state: {cache: {shape: [1, 3, 2]}}
    outputs: y
    schedules: {s: {chunk: 4, steps: 3}}
    backends:
      made: {use: %s}
"""


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("artifacts")

    def export(model, cache, file, inputs, outputs):
        torch.manual_seed(0)
        module, example = model().eval(), (torch.ones(1, 3, 4), torch.ones(cache))
        torch.onnx.export(module, example, folder / file, dynamo=False, input_names=inputs, output_names=outputs)
        return torch.jit.trace(module, example)

    export(Conv, (1, 3, 2), "odd.onnx", ["audio", "old"], ["out", "new"])
    export(TimeMajorConv, (1, 2, 3), "turned.onnx", ["x", "memory"], ["y", "next_memory"])
    export(Conv, (1, 3, 2), "exact.onnx", ["x", "cache"], ["y", "next_cache"]).save(folder / "m.pt")
    subprocess.run([pnnx.EXEC_PATH, "m.pt", "inputshape=[1,3,4],[1,3,2]", "fp16=0"], cwd=folder, capture_output=True)
    for suffix in ("param", "bin"):
        shutil.copy(folder / f"m.ncnn.{suffix}", folder / f"bare.{suffix}")
    return folder


@pytest.fixture
def check(check_text, artifacts, tmp_path):
    shutil.copytree(artifacts, tmp_path, dirs_exist_ok=True)
    return lambda options, case=CASE: check_text(case % options, "made")


@pytest.mark.parametrize(
    "options",
    [
        "onnxruntime, artifact: exact.onnx",
        "onnxruntime, artifact: exact.onnx, optimization: none, providers: cpu",
        "onnxruntime, artifact: odd.onnx, names: {x: audio, cache: old, y: out, next_cache: new}",
        "onnxruntime, artifact: turned.onnx, adapter: models.py:TransposeCache",
        "ncnn, artifact: m.ncnn.param",
        "ncnn, artifact: bare.param, options: {use_packing_layout: false}",
        "ncnn, artifact: bare.param, names: {cache: in1, next_cache: out1}",
        "torch, artifact: m.pt",
    ],
)
def test_a_ready_made_model_is_paired_and_carries_its_state(check, options):
    result = check(options)
    assert result.passed, result.message
    assert [tensor.name for tensor in result.tensors] == ["y", "cache"]
    assert check(options, CASE + "    seed: 1").verdict == "mismatch"


@pytest.mark.parametrize(
    ("options", "outcome", "said"),
    [
        ("artifact: odd.onnx", "error load", "the case gives:     x, cache\n  the artifact takes: audio, old\nRename"),
        ("artifact: odd.onnx, names: {audio: x}", "error load", "the artifact has no 'x'; it has audio, old"),
        ("artifact: odd.onnx, names: {x: audio, cache: old}", "mismatch compare", "expects: y, next_cache\n"),
        ("artifact: turned.onnx, names: {cache: memory}", "error run", "[1, 3, 2], and the artifact takes [1, 2, 3]"),
        ("artifact: absent.onnx", "error load", "a.case.yaml:7: backends.made.artifact: there is no"),
        ("artifact: exact.onnx, providers: [CUDAExecutionProvider]", "error load", "no provider 'CUDAExecution"),
        ("artifact: exact.onnx, ignore: cach", "error load", "matches no tensor. Did you mean 'cache'?"),
        ("artifact: exact.onnx, ignore: '*'", "error load", "leaves nothing to compare"),
    ],
)
def test_one_that_does_not_fit_shows_both_sides(check, options, outcome, said):
    result = check(f"onnxruntime, {options}")
    assert f"{result.verdict} {result.stage}" == outcome
    assert said in result.message


def test_an_extra_output_fails_until_it_is_ignored(check, tmp_path):
    model = onnx.load(tmp_path / "exact.onnx")
    model.graph.node.append(onnx.helper.make_node("Neg", ["y"], ["debug"]))
    model.graph.output.append(onnx.ValueInfoProto(name="debug"))
    onnx.save(model, tmp_path / "extra.onnx")
    assert [t.name for t in check("onnxruntime, artifact: extra.onnx").tensors if not t.passed] == ["debug"]
    assert check("onnxruntime, artifact: extra.onnx, ignore: debug").passed


def test_the_opset_that_is_asked_for_is_the_one_that_is_used(check_text):
    text = (
        "{model: torch.nn:Hardswish, inputs: {x: {shape: [4]}}, backends: {onnxruntime: {exporter: torchscript, %s}}}"
    )
    assert check_text(text % "opset: 14", "onnxruntime").passed
    assert check_text(text % "opset: 3", "onnxruntime").stage == "convert"


LAYERS = """
import ncnn
import numpy as np

kept = []

class Twice(ncnn.Layer):
    def __init__(self):
        super().__init__()
        self.one_blob_only = self.support_inplace = True
        kept.append(self)

    def forward_inplace(self, blob, options):
        np.asarray(blob)[...] *= 2
        return 0

def register(net):
    net.register_custom_layer("Twice", Twice, kept.remove)
"""


def test_a_custom_ncnn_layer(check_text, tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    (tmp_path / "m.param").write_text("7767517\n2 2\nInput in0 0 1 in0\nTwice twice 1 1 in0 out0\n")
    (tmp_path / "m.bin").touch()
    text = "{model: models.py:Gain, inputs: {x: {shape: [1, 4]}}, backends: {ncnn: {artifact: m.param, %s}}}"
    assert "it has no layer for Twice" in check_text(text % "", "ncnn").message
    result = check_text(text % "layers: layers.py:register", "ncnn")
    assert result.passed, result.message


def test_the_layer_that_ncnn_cannot_compute_is_named(check_text, tmp_path):
    layers = ["Input in0 0 1 in0", "ReLU first 1 1 in0 a", "Twice stuck 1 1 a b", "ReLU last 1 1 b out0"]
    (tmp_path / "layers.py").write_text(LAYERS.replace("return 0", "return -1"))
    (tmp_path / "m.param").write_text("\n".join(["7767517", "4 4", *layers, ""]))
    (tmp_path / "m.bin").touch()
    entry = "{ncnn: {artifact: m.param, layers: layers.py:register}}"
    result = check_text(f"{{model: models.py:Gain, inputs: {{x: {{shape: [1, 4]}}}}, backends: {entry}}}", "ncnn")
    assert result.stage == "run"
    assert "Twice 'stuck', layer 3 of 4 in m.param, gives nothing from [4]" in result.message


def test_ready_made_files_need_no_converter(project, artifacts, monkeypatch):
    shutil.copytree(artifacts, project.path, dirs_exist_ok=True)
    absent = "import sys; sys.modules.update(dict.fromkeys(['onnx', 'onnxscript', 'pnnx']))"
    monkeypatch.setenv("PYTHONPATH", str(project.write("absent/sitecustomize.py", absent).parent), prepend=os.pathsep)
    others = "      param: {use: ncnn, artifact: m.ncnn.param}\n      ncnn:\n      onnxruntime:"
    project.write("a.case.yaml", CASE % "onnxruntime, artifact: exact.onnx" + others)
    project.pytester.runpytest_subprocess("--equiv-update").assert_outcomes(passed=3, skipped=2)
