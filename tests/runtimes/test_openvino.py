import importlib

import pytest
import torch
from runtime_suite import RuntimeSuite, conv_and_example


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
