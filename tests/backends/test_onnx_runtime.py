"""Ready-made ONNX files of every kind, libraries and providers, here and on a device."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from equiv.backends import onnx_files, onnx_outline, registry
from equiv.case import schema
from equiv.records.errors import EquivError
from equiv.records.tensors import Signature
from equiv.sessions.onnx_operators import is_quantized_operator
from equiv.sessions.onnxruntime import OnnxSession, execution_of

PYTHON = shlex.quote(sys.executable)
CPU = "CPUExecutionProvider"
MODELS = """
    import torch

    class Twice(torch.nn.Module):
        def forward(self, x):
            return x * 2

    class Scaled(torch.nn.Module):
        def forward(self, x, factor):
            return x * factor
"""


def value(name, element=TensorProto.FLOAT, shape=(2, 3)):
    return helper.make_tensor_value_info(name, element, shape)


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def save(path, nodes=None, inputs=None, outputs=(), factor=2, **more):
    """By default, a model that gives y = 2x."""
    constants = [numpy_helper.from_array(np.float32(factor), "factor")]
    nodes = nodes or [node("Mul", "x factor", "y")]
    graph = helper.make_graph(nodes, "g", inputs or [value("x")], [value("y"), *outputs], constants)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("test", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9, **more), path)
    return path


def in_ort_format(path):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(path.with_suffix(".ort"))
    onnxruntime.InferenceSession(path, settings)
    return path.with_suffix(".ort")


def run(project, entries, model="Twice", inputs="", device=PYTHON):
    project.write("net.py", MODELS)
    backends = ", ".join(f"{name}: {{use: onnxruntime, {options}}}" for name, options in entries.items())
    keys = f"model: net.py:{model}, inputs: {{x: {{shape: [2, 3]}}, {inputs}}}, outputs: y"
    project.write("a.case.yaml", f"{{{keys}, backends: {{{backends}}}}}")
    results = project.run("--equiv-update", f"--equiv-device=board={device}")
    assert results, project.output
    assert "Traceback" not in project.output
    return {name: results[f"{name}[default]"] for name in entries}


def verdicts(results):
    return {name: result["verdict"] for name, result in results.items()}


def test_tensors_may_have_the_names_that_the_exporter_gives_to_operators(project):
    source = """
        from torch import nn

        def Net():
            return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.ReLU())
    """
    project.write("net.py", source)
    keys = "inputs: {linear: {shape: [3], dtype: int64, range: [0, 5]}}, outputs: [embedding]"
    project.write("a.case.yaml", f"{{model: 'net.py:Net', {keys}, backends: [onnxruntime]}}")
    assert project.verdicts("--equiv-update")["onnxruntime[default]"] == "pass"


def test_what_is_no_tensor_of_numbers_can_be_ignored_here_and_on_a_device(project):
    nodes = [
        node("Mul", "x factor", "y"),
        node("SequenceConstruct", "x y", "odd_list"),
        node("Cast", "y", "odd_text", to=TensorProto.STRING),
        node("Cast", "y", "odd_type", to=TensorProto.BFLOAT16),
    ]
    odd = [
        helper.make_tensor_sequence_value_info("odd_list", TensorProto.FLOAT, (2, 3)),
        value("odd_text", TensorProto.STRING),
        value("odd_type", TensorProto.BFLOAT16),
    ]
    in_ort_format(save(project.path / "m.onnx", nodes, outputs=odd))
    results = run(
        project,
        {
            "here": "artifact: m.onnx, ignore: odd*",
            "there": "artifact: m.ort, ignore: odd*, device: board",
            "not-ignored": "artifact: m.onnx, device: board",
            "list": "artifact: m.onnx, names: {y: odd_list}, device: board",
            "type": "artifact: m.onnx, names: {y: odd_type}",
        },
    )
    assert list(verdicts(results).values()) == ["pass", "pass", "mismatch", "error", "error"], project.output
    for kind in "list", "type":
        assert f"'odd_{kind}'" in results[kind]["message"]


def test_optional_inputs_and_those_with_a_default_are_fed_if_the_case_has_them(project):
    def optional(name, shape):
        return helper.make_value_info(name, helper.make_optional_type_proto(value(name, shape=shape).type))

    unwrapped = [node("OptionalGetElement", "x", "a"), node("Mul", "a factor", "y")]
    inputs = [optional("x", (2, 3)), value("factor", shape=()), optional("spare", ())]
    save(project.path / "m.onnx", unwrapped, inputs)
    widened = [node("Cast", "x", "a", to=TensorProto.FLOAT), node("Mul", "a factor", "y")]
    save(project.path / "narrow.onnx", widened, [value("x", TensorProto.BFLOAT16)])

    results = run(project, {"it": "artifact: m.onnx", "narrow": "artifact: narrow.onnx"})
    assert verdicts(results) == {"it": "pass", "narrow": "error"}, project.output
    assert (results["narrow"]["stage"], "bfloat16" in results["narrow"]["message"]) == ("load", True)
    assert verdicts(run(project, {"it": "artifact: m.onnx"}, "Scaled", "factor: {shape: []}")) == {"it": "pass"}


@pytest.mark.parametrize("name", ["QKVProjection", "VectorQuantizer", "DequantizeCodes"])
def test_a_function_with_a_name_like_a_quantised_operators_is_none(tmp_path, name):
    function = helper.make_function(
        "test", name, ["a", "b"], ["c"], [node("Mul", "a b", "c")], [helper.make_opsetid("", 18)]
    )
    path = save(tmp_path / "m.onnx", [node(name, "x factor", "y", domain="test")], functions=[function])
    assert not onnx_outline.is_quantized(path)


def test_every_quantised_operator_of_the_runtime_is_known():
    names = {operator.name for operator in onnxruntime.capi._pybind_state.get_all_operator_schema()}
    hinted = {name for name in names if any(word in name for word in ("uant", "Integer", "NBits", "QLinear", "QGemm"))}
    assert len(hinted) > 30
    assert [name for name in hinted if not is_quantized_operator(name)] == []


def test_a_file_in_ort_format_says_whether_it_is_quantised(tmp_path):
    rounding = [node("QuantizeLinear", "x factor", "q"), node("DequantizeLinear", "q factor", "y")]
    assert onnx_outline.is_quantized(in_ort_format(save(tmp_path / "rounded.onnx", rounding)))
    assert not onnx_outline.is_quantized(in_ort_format(save(tmp_path / "plain.onnx")))


def test_a_compiled_context_is_among_a_models_files_if_it_lies_beside_it(tmp_path):
    def files(location, embed_mode=0):
        context = node("EPContext", "x", "y", domain="com.microsoft", embed_mode=embed_mode, ep_cache_context=location)
        return onnx_outline.files_beside(save(tmp_path / "m.onnx", [context]))

    (tmp_path / "m.bin").touch()
    assert files("./m.bin") == [tmp_path / "m.bin"]
    assert files(b"\xff\x00compiled", embed_mode=1) == []
    for location in "absent.bin", f"../{tmp_path.name}/m.bin", str(tmp_path / "m.bin"):
        with pytest.raises(EquivError, match=r"\.bin"):
            files(location)


def test_a_large_model_is_never_serialised_whole_on_its_way_to_float16(tmp_path, monkeypatch):
    (tmp_path / "made").mkdir()
    path = save(tmp_path / "made/m.onnx")
    monkeypatch.setattr(onnx_files, "GREATEST_INLINE_BYTES", 0)
    monkeypatch.setattr("onnxruntime.transformers.float16.infer_shapes", pytest.fail)
    onnx_files.to_float16(path, kept=())
    assert [tensor.data_type for tensor in onnx.load(path).graph.initializer] == [TensorProto.FLOAT16]


@pytest.fixture
def libraries(project):
    """right/libscale.so doubles a tensor, and wrong/libscale.so nearly does."""
    if sys.platform == "win32" or not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    for folder, factor in {"right": 2, "wrong": 2.001}.items():
        (project.path / folder).mkdir()
        source, library = Path(__file__).with_name("ort_library.c"), project.path / folder / "libscale.so"
        subprocess.run(["cc", "-shared", "-fPIC", f"-DFACTOR={factor}", source, "-o", library], check=True)


def test_a_library_of_custom_operators_runs_here_and_is_sent_to_a_device(project, libraries):
    save(project.path / "m.onnx", [node("Scale", "x", "y", domain="test")])
    results = run(
        project,
        {
            "here": "artifact: m.onnx, custom_ops: right/libscale.so",
            "there": "artifact: m.onnx, custom_ops: [right/libscale.so], device: board",
            "wrong": "artifact: m.onnx, custom_ops: wrong/libscale.so, device: board",
            "no-library": "artifact: m.onnx, custom_ops: net.py",
        },
    )
    assert list(verdicts(results).values()) == ["pass", "pass", "mismatch", "error"], project.output


def test_a_plugin_provider_runs_here_and_on_a_device(project, libraries):
    save(project.path / "m.onnx", [node("Add", "x x", "y")])
    project.write(
        "right/scale_plugin.py", "get_library_path = lambda: __file__.replace('scale_plugin.py', 'libscale.so')"
    )
    only_there = f"env PYTHONPATH={shlex.quote(str(project.path / 'right'))} {PYTHON}"
    plugin = "artifact: m.onnx, plugins: right/libscale.so"
    entries = {
        "here": f"{plugin}, providers: [scale, cpu]",
        "package": "artifact: m.onnx, plugins: scale_plugin, providers: scale, hardware: CPU, device: board",
        "wrong": "artifact: m.onnx, plugins: wrong/libscale.so, providers: scale, device: board",
        "unused": plugin,
        "elsewhere": f"{plugin}, providers: scale, hardware: npu",
    }
    results = run(project, entries, device=only_there)
    assert list(verdicts(results).values()) == ["pass", "pass", "mismatch", "error", "error"], project.output
    for name in "here", "package":
        assert (results[name]["provider"], results[name]["computed_in"]) == ("ScaleExecutionProvider", "unknown")


@pytest.mark.parametrize(
    ("provider", "options", "computed_in", "unmet"),
    [
        ("CUDAExecutionProvider", {}, "float32", []),
        ("TensorrtExecutionProvider", {}, "unknown", []),
        ("DmlExecutionProvider", {}, "unknown", []),
        ("QNNExecutionProvider", {"backend_path": "/opt/libQnnHtp.so"}, "unknown", ["precision"]),
        ("QNNExecutionProvider", {"backend_type": "gpu"}, "unknown", []),
    ],
)
def test_the_type_of_a_fused_nodes_output_is_not_taken_for_its_arithmetic(provider, options, computed_in, unmet):
    nodes = [{"provider": provider, "op_name": "Node_0", "output_type_shape": [{"float": [2, 3]}]}]
    execution = execution_of(nodes, {provider: options}, "float32")
    assert (execution.computed_in, list(execution.unmet)) == (computed_in, unmet)


def test_nvidias_libraries_are_loaded_and_tf32_is_off_before_tensorrt_starts(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["TensorrtExecutionProvider", CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: seen.append(os.environ["NVIDIA_TF32_OVERRIDE"]))
    with pytest.warns(UserWarning, match="not in available"), pytest.raises(EquivError, match="did not start"):
        OnnxSession(save(tmp_path / "m.onnx"), Signature((), ()), 1, "all", {"tensorrt": {}}, {})
    assert seen == ["0"]


def test_an_onnx_references_default_backends_are_those_that_say_they_convert_it():
    saying_so = [name for name in schema.BUILT_IN_BACKENDS if registry.backend_class(name).converts_onnx]
    assert list(schema.ONNX_BACKENDS) == ["torch", *saying_so]
