import math
import platform
import re
import shutil
from pathlib import Path

import onnx
import psutil
import pytest
import torch
from quantized_models import Stack

import equiv
from equiv.backends.ncnn import Ncnn, NcnnOptions
from equiv.backends.quantizer import covers
from equiv.case import document
from equiv.compare.decisions import gauge_for
from equiv.diagnose.quantized.naming import few_patterns
from equiv.records.results import size_text
from equiv.report import terminal

MODELS = Path(__file__).with_name("quantized_models.py")
ONNX = {"use": "onnxruntime", "exporter": "torchscript"}
INT8 = ONNX | {"precision": "int8", "quantize": {"weight_type": "quint8"}}
STREAM = {
    "inputs": {"x": {"shape": [6, 16]}},
    "state": {"level": {"shape": [6, 16]}},
    "outputs": ["y"],
    "schedules": {"short": {"steps": 2}, "long": {"steps": 18}},
}


def model(name, **args):
    return {"factory": f"{MODELS}:{name}", "args": args}


def check(reference, entry, schedule="long", diagnose=True, keys=STREAM):
    return equiv.check(equiv.Case(model=reference, backends={"it": entry}, **keys), "it", schedule, diagnose=diagnose)


def pasted(advice):
    return document.load("\n".join(advice.split("`")[1::2]))


def test_without_a_budget_it_is_red_and_the_suggested_one_holds_on_every_schedule():
    result = check(model("Stack"), INT8, "short", diagnose=False)
    assert (result.verdict, result.precision, result.computed_in) == ("mismatch", "int8", "int8 and float32")
    assert "This model is quantised" in result.message
    assert re.search(
        r"y: SNR \d\d\.\d dB at its worst step .* at its median; argmax flips in \d+ of 12", result.message
    )
    block = document.load(result.message[result.message.index("tolerance:") :])
    assert list(block["tolerance"]) == ["y"]
    passing = check(model("Stack"), INT8 | block, None)
    assert passing.passed
    assert 0.6 < max(tensor.tolerance_used for tensor in passing.tensors) < 0.71  # The margin is 3 to 4 dB.


def test_it_says_before_the_budget_that_decisions_change():
    message = check(model("Tied"), INT8, None, False, {"inputs": {"x": {"shape": [200, 16]}}}).message
    assert message.index("Decisions change") < message.index("tolerance:")


def test_it_says_whether_the_loss_grows():
    longer = STREAM | {"schedules": {"long": {"steps": 300}}}
    assert "the loss is steady" in check(model("Stack"), INT8, diagnose=False).message
    assert "the loss grows" in check(model("Drifting"), INT8, diagnose=False, keys=longer).message


def test_a_ruined_model_gets_no_budget_but_its_layer_and_remedies_that_work():
    result = check(model("Stack", loud=400), INT8)
    assert "too great for a budget" in result.message
    assert "tolerance:" not in result.message
    assert (result.diagnosis.cause, result.diagnosis.module) == ("quantization", "middle")
    in_float, per_channel = result.diagnosis.advice  # So small a layer is smaller than the nodes that quantise it.
    assert ("per_channel: true" in per_channel, pasted(in_float)["keep_float32"]) == (True, ["middle"])
    first, second = (check(model("Stack", loud=400), INT8 | pasted(one), None) for one in (in_float, per_channel))
    assert (first.passed, second.passed, first.size_bytes < second.size_bytes) == (True, True, True)
    assert in_float.startswith(size_text(first.size_bytes))


def test_a_setting_that_leaves_enough_for_a_budget_is_offered_with_one():
    keys = {"inputs": {"x": {"shape": [6, 64]}}, "outputs": ["y"]}
    diagnosis = check(model("Coarse"), INT8, None, keys=keys).diagnosis
    (advice,) = map(pasted, diagnosis.advice)
    assert advice["quantize"]["per_channel"]
    assert advice["tolerance"]["y"]["snr"] < 27
    assert check(model("Coarse"), INT8 | advice, None, keys=keys).passed


def test_no_remedy_leaves_nearly_all_weights_in_float():
    keys = {"inputs": {"x": {"shape": [6, 64]}}, "outputs": ["y"], "tolerance": {"y": {"snr": 50}}}
    diagnosis = check(model("Coarse"), INT8, None, keys=keys).diagnosis
    assert (diagnosis.advice, "nearly all of its weights" in diagnosis.notes[-1]) == ((), True)


def test_no_remedy_is_larger_than_a_variant_that_is_good_enough():
    better = INT8 | {"quantize": {"weight_type": "quint8", "per_channel": True}}
    backends = {"it": INT8, "better": better}
    keys = {"inputs": {"x": {"shape": [6, 64]}}, "outputs": ["y"], "tolerance": {"y": {"snr": 30}}}
    diagnosis = equiv.check(equiv.Case(model=model("wide"), backends=backends, **keys), "it").diagnosis
    assert [list(pasted(advice)) for advice in diagnosis.advice] == [["quantize"]]
    assert "'better'" in diagnosis.notes[-1]


def test_state_needs_no_budget_beside_the_outputs_but_must_be_intact():
    budget = {"tolerance": {"y": {"snr": 25}}}
    assert check(model("Stack"), INT8 | budget, diagnose=False).passed
    for entry in (INT8 | {"model": model("Forgetful")}, ONNX | {"model": model("shifted")}):
        result = check(model("Stack"), entry | {"tolerance": {"y": {"snr": 3}}}, diagnose=False)
        assert [tensor.name for tensor in result.tensors if not tensor.passed] == ["level"]


def test_a_loss_in_padding_is_told_apart():
    inputs = {"x": {"shape": [2, 6, 16]}, "length": {"shape": [2], "dtype": "int64", "range": [2, 4]}}
    keys = {"inputs": inputs, "outputs": ["hidden"]}
    message = check(model("Padded"), INT8, None, False, keys).message
    assert ("argmax" in message, "too great" in message, "tolerance:" in message) == (False, False, False)
    valid = document.load(message.split("`")[-2])
    assert check(model("Padded"), INT8 | {"tolerance": {"hidden": {"snr": 30}}}, None, False, keys | valid).passed


@pytest.mark.parametrize(
    ("name", "values", "are_scores"),
    [
        ("logits", torch.ones(2, 32), True),
        ("last_hidden_state", torch.ones(2, 30), False),
        ("y", torch.ones(2, 384), False),
        ("y", torch.ones(2, 10), True),
        ("y", torch.ones(2, 16).softmax(-1), True),
        ("encoded", torch.ones(2, 16).log_softmax(-1), True),
    ],
)
def test_only_scores_have_an_argmax(name, values, are_scores):
    assert gauge_for(name, values.numpy()).argmax == are_scores


def test_many_layers_get_few_names():
    blocks = [f"encoder.layers.{number}.{part}" for number in range(12) for part in ("ff.up", "ff.down", "q", "k")]
    layers = [*blocks, "front.0", "front.1", "head"]
    downs = [name for name in layers if name.endswith("down")]
    assert few_patterns([*downs, "front.0", "front.1"], layers) == ["encoder.layers.*.ff.down", "front"]
    assert few_patterns(downs[:2], layers) == downs[:2]
    chosen = [*downs[:9], *blocks[2:12:4], "head"]
    patterns = few_patterns(chosen, layers)
    covered = {name for name in layers if any(covers(pattern, name) for pattern in patterns)}
    assert (len(patterns) <= 6, covered >= set(chosen), len(covered)) == (True, True, len(chosen) + 3)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_ready_made_file_is_recognised_and_ranked(form, tmp_path):
    from onnxruntime import quantization

    torch.manual_seed(0)
    stack, names = Stack(400).eval(), {"input_names": ["x", "level"], "output_names": ["y", "next_level"]}
    torch.onnx.export(stack, (torch.ones(6, 16), torch.zeros(6, 16)), tmp_path / "float.onnx", dynamo=False, **names)
    calls = iter([{"x": torch.randn(6, 16).numpy() * 1.5, "level": torch.zeros(6, 16).numpy()} for _ in range(30)])
    reader = type("Reader", (), {"get_next": lambda _: next(calls, None)})()
    unsigned = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    path = tmp_path / "int8.onnx"
    quantization.quantize_static(tmp_path / "float.onnx", path, reader, quantization.QuantFormat[form], **unsigned)
    result = check(model("Stack", loud=400), {"use": "onnxruntime", "artifact": path, "tolerance": {"*": {"snr": 20}}})
    assert "This model is quantised." in result.message
    assert result.diagnosis.module == "middle"
    assert "'middle' left in float" in result.diagnosis.advice[0]


def test_an_onnx_reference_has_its_nodes_named(tmp_path):
    names = {"input_names": ["x", "level"], "output_names": ["y", "next_level"]}
    example = torch.ones(6, 16), torch.zeros(6, 16)
    torch.onnx.export(Stack(400).eval(), example, tmp_path / "float.onnx", dynamo=False, **names)
    diagnosis = check({"file": tmp_path / "float.onnx"}, INT8).diagnosis
    assert diagnosis.module == "/middle/Gemm_MatMul"
    assert pasted(diagnosis.advice[0])["quantize"]["nodes_to_exclude"] == ["/middle/Gemm_MatMul"]


def test_weights_that_the_exporter_folds_or_reorders_are_still_found():
    result = check(model("Folded"), INT8, None, keys={"inputs": {"x": {"shape": [1, 4, 12]}}})
    assert result.diagnosis.module == "conv"
    assert "'lstm'" in result.diagnosis.notes[0]
    assert not [note for note in result.diagnosis.notes if "not the reference's" in note]


@pytest.mark.parametrize("variant", ["rounded_weights", "with_fake_quantizers"])
def test_a_fake_quantised_variant_is_ranked(variant):
    result = check(model("Stack", loud=400), {"use": "torch", "model": model(variant, loud=400)})
    assert ("This model is quantised" in result.message, result.diagnosis.module) == (True, "middle")


def test_a_variant_that_is_merely_wrong_is_not_called_quantised():
    result = check(model("Stack"), {"use": "torch", "model": model("shifted")}, diagnose=False)
    assert (result.verdict, "quantised" in result.message) == ("mismatch", False)


def test_a_fault_beside_the_quantisation_is_not_blamed_on_a_layer():
    diagnosis = check(model("Stack"), INT8 | {"model": model("shifted")}).diagnosis
    assert (diagnosis.cause, diagnosis.module, diagnosis.advice) == (None, None, ())
    assert "some of the loss lies elsewhere" in " ".join(diagnosis.notes)


def saturates():
    flags = Path("/proc/cpuinfo").read_text() if psutil.LINUX else "vnni"
    return platform.machine() == "x86_64" and "avx2" in flags and "vnni" not in flags


def test_saturation_is_told_from_a_bad_model():
    keys = {"inputs": {"x": {"shape": [4, 32], "range": [0.5, 1]}}}
    diagnosis = check(model("Saturating"), ONNX | {"precision": "int8"}, None, keys=keys).diagnosis
    assert diagnosis.cause == ("saturation" if saturates() else "quantization")
    assert any("weight_type: QUInt8" in advice for advice in diagnosis.advice) == saturates()


@pytest.mark.parametrize(
    ("tolerance", "step", "verdict", "said"),
    [
        ({"snr": 30}, 2.5, "mismatch", "along axis 0, index 2 is stuck at"),
        ({"snr": 30, "atol": 1.3}, 2.5, "pass", "along axis 0, index 2 is stuck at"),
        ({"threshold": -1}, 2.5, "pass", "along axis 0, index 2 is stuck at"),
        ({"snr": 30}, 0.25, "pass", "snr"),
        ({"snr": 30, "each": 0}, 0.25, "mismatch", "dB at index 2 of axis 0, 30 dB required"),
        ({"cosine": 0.999, "each": 0}, 0.25, "mismatch", "at index 2 of axis 0"),
        ({"snr": 30, "each": 0}, 0.01, "pass", "snr"),
    ],
)
def test_a_budget_does_not_hide_a_quiet_row(tolerance, step, verdict, said):
    keys = {"inputs": {"x": {"shape": [3, 20]}}, "tolerance": {"*": tolerance}}
    result = check(model("Detector"), {"use": "torch", "model": model("Detector", step=step)}, None, False, keys)
    assert (result.verdict, said in terminal.failure(result)) == (verdict, True)


def test_the_table_and_the_series_show_the_rule_in_force():
    budgets = {"y": {"snr": 60, "cosine": 0.9, "argmax": True, "tie": 1}, "level": {"snr": 20}}
    result = check(model("Stack"), INT8 | {"tolerance": budgets}, diagnose=False)
    y, level = result.tensors
    assert [(budget.key, budget.used > 1) for budget in y.budgets] == [
        ("snr", True),
        ("cosine", False),
        ("argmax", False),
    ]
    assert f"SNR {y.snr:.1f} dB" in y.problem
    assert max(level.series.errors) == level.tolerance_used < min(level.series.limits)
    text = terminal.failure(result)
    assert re.search(r"^y +0 .* - +- +SNR", text, re.M)
    assert f"level (snr 20): snr {level.snr:.1f} dB" in text


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("quantize: {per_channel: true}", "add 'precision: int8'"),
        ("precision: int8, quantize: {per_chanel: true}", "Did you mean 'per_channel'?"),
        ("precision: int8, quantize: {weight_type: int4}", "weight_type: 'int4' is not allowed"),
        ("precision: int8, quantize: {nodes_to_exclude: /model/Gemm}", "Did you mean '/model/Gemm_MatMul'?"),
        ("precision: int8, quantize: {op_types_to_quantize: Conv}", "found nothing to quantise"),
    ],
)
def test_mistakes(project, options, said):
    shutil.copy(MODELS, project.path)
    backends = f"{{onnxruntime: {{exporter: torchscript, {options}}}}}"
    keys = f"inputs: {{x: {{shape: [1, 32]}}}}, backends: {backends}"
    project.write("a.case.yaml", f"{{model: {MODELS.name}:Saturating, {keys}}}")
    project.run("--equiv-update")
    assert (project.outcome.ret != 0, said in project.output) == (True, True)


@pytest.mark.parametrize(
    ("layer", "is_quantized"),
    [
        ("InnerProduct fc 1 1 in0 out0 0=4 1=1 2=64 8=2", True),
        ("Gemm gemm 1 1 in0 out0 7=0 8=4 9=16 18=2", True),
        ("Gemm gemm 1 1 in0 out0 7=0 8=4 9=16", False),
        ("Convolution conv 1 1 in0 out0 0=4 18=2 8=0", False),
    ],
)
def test_an_ncnn_file_is_recognised_by_its_scales(layer, is_quantized, tmp_path):
    (tmp_path / "model.param").write_text(f"7767517\n2 2\nInput in0 0 1 in0\n{layer}\n")
    assert Ncnn(NcnnOptions()).is_quantized(tmp_path / "model.param") == is_quantized


@pytest.mark.parametrize("layer", ["Conv1d(16, 16, 3)", "Linear(16, 16)"])
def test_a_weight_under_weight_norm_is_quantised(project, layer):
    project.write(
        "net.py", f"from torch.nn import *\nmake = lambda: utils.parametrizations.weight_norm({layer}, dim=1)"
    )
    int8 = "int8: {use: onnxruntime, exporter: torchscript, precision: int8, tolerance: {y: {snr: 30}}"
    int8 += ", quantize: {weight_type: QUInt8}}"  # Signed weights overflow on a CPU without VNNI.
    keys = "model: net.py:make, inputs: {x: {shape: [1, 16, 16]}}, outputs: y"
    project.write("a.case.yaml", f"{{{keys}, backends: {{{int8}}}}}")
    result = project.run("--equiv-update")["int8[default]"]
    assert (result["verdict"], result["computed_in"]) == ("pass", "int8 and float32"), result["message"]
    (made,) = project.path.glob(".pytest_cache/d/equiv/*/model.onnx")
    weights = [tensor for tensor in onnx.load(made).graph.initializer if math.prod(tensor.dims) > 16]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.UINT8]


def test_a_quantised_file_that_lacks_an_output_gets_no_cause_but_that(project):
    project.write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self, count=2):
                super().__init__(64, 64)
                self.count = count

            def forward(self, x):
                return (super().forward(x), x + 1)[: self.count]
        """,
    )
    shared = "inputs: {x: {shape: [2, 64]}}\nbackends: {it: {use: onnxruntime, %s}}\n"
    one = "model: {factory: 'net.py:Net', args: [1]}\noutputs: [y]\n"
    project.write("a.case.yaml", one + shared % "exporter: torchscript, precision: int8")
    project.run("--equiv-update")
    (made,) = project.path.glob(".pytest_cache/d/equiv/*/model.onnx")
    project.write("a.case.yaml", "model: net.py:Net\noutputs: [y, z]\n" + shared % f"artifact: '{made}'")
    result = project.run("--equiv-update", diagnose=True)["it[default]"]
    assert ("do not pair up" in result["message"], result["diagnosis"]) == (True, None)
