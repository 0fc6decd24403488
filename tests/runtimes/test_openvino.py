import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runtime_suite import RuntimeSuite, conv_and_example

from equiv.records.errors import EquivError
from equiv.records.tensors import Signature
from equiv.sessions import Execution


@pytest.fixture
def ov():
    return import_openvino()


def import_openvino():
    importlib.import_module("equiv.sessions.openvino")  # It turns the telemetry off.
    return pytest.importorskip("openvino")


def converted(module, example):
    model = import_openvino().convert_model(module, example_input=example, input=[list(x.shape) for x in example])
    for port, name in zip((*model.inputs, *model.outputs), ("x", "cache", "y", "next_cache"), strict=True):
        port.get_tensor().set_names({name})
    return model


class TestOpenVino(RuntimeSuite):
    backend = "openvino"
    ready_made = "artifact: m.xml"

    def write_as_the_vendor_says(self, module, example, folder):
        import_openvino().save_model(converted(module, example), folder / "m.xml", compress_to_fp16=False)

    def test_weights_that_the_vendors_default_rounded_fail_as_float32(self, ov, check_text, tmp_path):
        ov.save_model(converted(*conv_and_example()), tmp_path / "m.xml")
        assert check_text(self.conv_case(self.ready_made), "it").verdict == "mismatch"
        assert check_text(self.conv_case(f"{self.ready_made}, precision: float16"), "it").passed

    def test_layers_that_are_fused_into_one_still_show_bfloat16(self, ov, check_text):
        if "BF16" not in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            pytest.skip("this CPU has no bfloat16")
        keys = "model: equiv.testing.models:Branches, inputs: {x: {shape: [2, 32]}}"
        result = check_text(f"{{{keys}, backends: {{it: {{use: openvino, precision: bfloat16}}}}}}", "it")
        assert (result.verdict, "bfloat16" in result.computed_in) == ("pass", True)

    def test_state_inside_a_file_is_compared_and_reset(self, ov, check_text, tmp_path):
        from openvino.passes import MakeStateful, Manager

        model, passes = converted(*conv_and_example()), Manager()
        passes.register_pass(MakeStateful({"cache": "next_cache"}))
        passes.run_passes(model)
        ov.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
        two_streams = self.conv_case(self.ready_made).replace("steps: 3}", "steps: 3}, t: {chunk: 4, steps: 2}")
        result = check_text(two_streams, "it")
        assert result.passed, result.message
        assert [tensor.name for tensor in result.tensors] == ["y", "cache"]

    def test_an_onnx_file_as_the_reference(self, check_text, tmp_path):
        names = {"input_names": ["x", "cache"], "output_names": ["y", "next_cache"]}
        torch.onnx.export(*conv_and_example(), tmp_path / "m.onnx", dynamo=False, **names)
        result = check_text(self.conv_case().replace("models.py:Conv", "{file: m.onnx}"), "it")
        assert result.passed, result.message

    @pytest.mark.parametrize("device_name", ["auto", "hetero:cpu", "multi:cpu"])
    def test_a_virtual_device_quantises_no_more_than_the_cpu_behind_it(self, ov, tmp_path, device_name):
        """Left alone, the CPU rounds activations to 8 bits wherever the weights are stored so."""
        from equiv.sessions.openvino.session import OpenVinoSession

        ops, random = ov.opset13, np.random.default_rng(0)
        x, stored = random.normal(size=(4, 256)).astype("f"), random.integers(256, size=(64, 256), dtype=np.uint8)
        scales = random.uniform(0.01, 0.02, (64, 1)).astype("f")
        weights = ops.multiply(ops.convert(ops.constant(stored), np.float32), ops.constant(scales))
        given = ops.parameter(x.shape, np.float32, name="x")
        ov.save_model(ov.Model([ops.matmul(given, weights, False, True)], [given]), tmp_path / "m.xml", False)

        session = OpenVinoSession(tmp_path / "m.xml", Signature((), ()), 1, "int8", device_name.upper(), {}, True)
        (y,) = session.run(dict.fromkeys(session.inputs, x)).values()
        np.testing.assert_allclose(y, x @ (stored * scales).T, atol=1e-3)
        on_the_cpu = session._compiled.get_property("DEVICE_PROPERTIES")["CPU"]
        assert (on_the_cpu["KV_CACHE_PRECISION"], on_the_cpu["DYNAMIC_QUANTIZATION_GROUP_SIZE"]) == (ov.Type.f32, 0)
        assert session.execution() == Execution("int8 and float32", "CPU")

    def test_float16_on_auto_is_what_it_is_on_the_cpu(self):
        auto, cpu = (self.result(self.stream, precision="float16", device_name=name) for name in ("auto", "cpu"))
        assert (auto.verdict, auto.computed_in) == ("pass", cpu.computed_in)

    def test_the_npu_is_asked_only_for_float16(self, ov, monkeypatch):
        from equiv.sessions.openvino.devices import guards

        properties = {"OPTIMIZATION_CAPABILITIES": ["FP16", "INT8"], "SUPPORTED_PROPERTIES": {}}
        core = SimpleNamespace(available_devices=["NPU"], get_property=lambda _, name: properties[name])
        monkeypatch.setattr(ov, "Core", lambda: core)
        for precision in "float16", "int8":
            assert guards("NPU", precision, 1, True) == {"NPU": {"INFERENCE_PRECISION_HINT": "f16"}}
        with pytest.raises(EquivError, match="precision: float16"):
            guards("NPU", "float32", 1, True)

    def test_a_first_device_that_ran_nothing_is_no_pass(self):
        assert self.result(self.stream, device_name="auto:npu,cpu").verdict == "error"

    def test_through_torch_export(self):
        self.assert_passes(self.stream, exporter="dynamo")

    @pytest.mark.parametrize(
        ("options", "said"),
        [({"device_name": "npu.7"}, "finds no device 'NPU.7'"), ({"config": {"speed": 1}}, "no property 'SPEED'")],
    )
    def test_a_setting_that_cannot_be_had_is_an_error(self, options, said):
        result = self.result(self.stream, **options)
        assert (result.verdict, result.stage) == ("error", "load")
        assert said in result.message

    def test_a_refused_operator_is_named_in_a_line_with_its_reason(self):
        pool = {"factory": "torch.nn:AvgPool2d", "args": {"kernel_size": 2, "divisor_override": 1}}
        first, reason, *_ = self.result({"model": pool, "inputs": {"x": {"shape": [1, 2, 4, 4]}}}).message.splitlines()
        assert first == "OpenVINO cannot convert aten::avg_pool2d."
        assert "divisor_override" in reason

    def test_the_search_finds_a_known_fault_and_its_script_shows_it(self, tmp_path):
        found = self.known_fault("empty_mask_row", tmp_path, "explore").diagnosis
        assert found.operator == "torch.nn.functional.scaled_dot_product_attention"
        assert found.script
