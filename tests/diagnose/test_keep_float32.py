import math
from pathlib import Path

import onnx
import pytest

import equiv
from equiv.backends.entry import Entry
from equiv.runner import CaseRunner, Settings
from equiv.sessions.ncnn.graph import read_layers

MODELS = Path(__file__).with_name("half_models.py")
ONNX = {"use": "onnxruntime", "exporter": "torchscript"}
CLOCK = {"x": {"shape": [8, 4]}, "ticks": {"shape": [8], "range": [3000, 6000]}}
slow = pytest.mark.slow


def case_of(name, inputs, **backends):
    return equiv.Case(model=f"{MODELS}:{name}", inputs=inputs, outputs=["y"], backends=backends)


@pytest.mark.parametrize(
    "backend",
    [
        ONNX,
        {"use": "coreml-mil"},
        {"use": "torch"},
        pytest.param({"use": "onnxruntime"}, marks=slow),
        pytest.param({"use": "coreml-mil", "exporter": "export"}, marks=slow),
    ],
)
def test_a_method_stays_in_float32_with_its_input_and_a_shared_constant(backend):
    half = backend | {"precision": "float16", "tolerance": {"y": {"snr": 45}}}
    case = case_of("Clock", CLOCK, wrong=half | {"keep_float32": "mix"}, right=half | {"keep_float32": ["pha*"]})
    wrong, right = (equiv.check(case, name, diagnose=False) for name in ("wrong", "right"))
    assert (wrong.verdict, right.verdict) == ("mismatch", "pass"), right.message
    assert right.tensors[0].snr < 90  # The rest is in float16.


def test_an_overflow_in_a_kept_module_is_none_unless_it_leaves_the_module():
    half = ONNX | {"precision": "float16"}
    entries = {"right": half | {"keep_float32": "1.norm"}, "wrong": half | {"keep_float32": "1.forward"}}
    case = case_of("overflowing", {"x": {"shape": [4, 16]}}, **entries)
    assert [equiv.check(case, name, diagnose=False).passed for name in entries] == [True, False]


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=slow)])
def test_int8_leaves_just_those_weights_in_float(exporter):
    entry = {"use": "onnxruntime", "exporter": exporter, "precision": "int8", "keep_float32": ["twice", "*.out_proj"]}
    case = case_of("Attending", {"x": {"shape": [5, 2, 16]}}, it=entry)
    with CaseRunner(case, Settings()) as runner:
        model = onnx.load(runner.convert(Entry.of(case, "it")).artifact)
    weights = {(math.prod(t.dims), t.data_type) for t in model.graph.initializer if math.prod(t.dims) > 100}
    assert {size for size, kind in weights if kind == onnx.TensorProto.INT8} == {16 * 7}
    assert exporter == "dynamo" or not any(node.doc_string for node in model.graph.node)


def test_pytorch_keeps_changes_in_place_and_the_models_own_float32():
    case = case_of(
        "Counting", {"x": {"shape": [4, 16]}}, it={"use": "torch", "precision": "float16", "keep_float32": "first"}
    )
    result = equiv.check(case, "it", diagnose=False)
    assert result.passed, result.message


@pytest.mark.parametrize(
    ("model", "inputs", "pattern", "kinds"),
    [
        ("Clock", CLOCK, "phases", ["BinaryOp", "UnaryOp"]),
        ("Normed", {"x": {"shape": [1, 64, 5]}}, "0", ["Convolution1D"]),  # With the norm and the ReLU fused into it
    ],
)
def test_ncnn_turns_16_bits_off_for_just_those_layers(model, inputs, pattern, kinds):
    case = case_of(model, inputs, it={"use": "ncnn", "precision": "float16", "keep_float32": pattern})
    with CaseRunner(case, Settings()) as runner:
        layers = read_layers(runner.convert(Entry.of(case, "it")).artifact)
    assert [layer.kind for layer in layers if layer.mask and layer.computes] == kinds


def test_mistakes():
    result = equiv.check(case_of("Clock", CLOCK, it=ONNX | {"precision": "float16", "keep_float32": "phase"}), "it")
    assert (result.verdict, "Did you mean 'phases'?" in result.message) == ("error", True)
    with pytest.raises(equiv.CaseError, match="no effect in float32"):
        equiv.check(case_of("Clock", CLOCK, it=ONNX | {"keep_float32": "mix"}), "it")
