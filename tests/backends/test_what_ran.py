"""A result says what really ran, and a pass is not owed to something that was not asked for."""

import platform

import onnx
import pytest

from equiv.backends.onnxruntime import OnnxOptions, OnnxRuntime

x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="ARM computes in float16")

MODELS = """
    import torch

    class Power(torch.nn.Module):
        def forward(self, x):
            return x / (x * x).mean(-1, keepdim=True).sqrt()

    class Net(torch.nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.gain, self.linear, self.norm = gain, torch.nn.Linear(8, 8), Power()

        def forward(self, x):
            return self.norm(self.linear(x) * self.gain)

    class Harmless(Net):
        def forward(self, x):
            masked = self.linear(x) + torch.tensor([0.0] * 7 + [-1e9])
            return masked.softmax(-1) + 1 / (1 + (x.abs() + 12).exp()) + torch.nn.functional.layer_norm(x * 500, [8])
"""
ONNX = "use: onnxruntime, exporter: torchscript"


@pytest.fixture
def check(project):
    project.write("net.py", MODELS)

    def run(options, model="net.py:Net"):
        project.write(
            "a.case.yaml", f"{{model: {model}, inputs: {{x: {{shape: [4, 8]}}}}, backends: {{it: {{{options}}}}}}}"
        )
        return project.run("--equiv-update").get("it[default]")

    return run


@x86
@pytest.mark.parametrize(("backend", "provider"), [(ONNX, "CPUExecutionProvider"), ("use: ncnn", "CPU")])
def test_float16_that_only_rounds_weights_says_so_and_cannot_hide_an_overflow(check, backend, provider):
    result = check(f"{backend}, precision: float16")
    assert (result["verdict"], result["computed_in"], result["provider"]) == ("pass", "float32", provider)
    assert "this CPU computed in float32" in result["warnings"][-1]

    result = check(f"{backend}, precision: float16", "{factory: net.py:Net, args: [1000]}")
    assert (result["verdict"], result["stage"]) == ("error", "run")
    assert "`mul` in 'norm' (net.py:5) reaches" in result["message"]


def test_an_overflow_that_changes_no_result_is_no_error(check):
    assert check(f"{ONNX}, precision: float16", "net.py:Harmless")["verdict"] == "pass"


@x86
def test_a_ready_made_float16_file_cannot_hide_an_overflow_either(project, check):
    loud = "{factory: net.py:Net, args: [1000]}"
    check(f"{ONNX}, precision: float16", loud)
    (made,) = project.path.glob(".pytest_cache/d/equiv/*/model.onnx")
    result = check(f"use: onnxruntime, precision: float16, artifact: '{made}', names: {{output.0: output_0}}", loud)
    assert (result["verdict"], "overflows float16" in result["message"]) == ("error", True)


@x86
def test_nor_can_an_onnx_reference(project, check):
    check(ONNX, "{factory: net.py:Net, args: [1000]}")
    (made,) = project.path.glob(".pytest_cache/d/equiv/*/model.onnx")
    message = check("use: onnxruntime, precision: float16", f"{{file: '{made}'}}")["message"]
    assert "the Mul node '/model/norm/Mul' reaches" in message


@x86
@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (50000, "error")])
def test_an_onnx_reference_with_a_constant_is_watched_too(project, gain, verdict):
    text = """<ir_version: 8, opset_import: ["" : 17]> net (float[1] gain, float[8] x) => (float[8] y) {
        loud = Mul(x, gain)
        y = Div(loud, gain)
    }"""
    onnx.save(onnx.parser.parse_model(text), project.path / "net.onnx")
    inputs = f"{{gain: {{constant: {gain}}}, x: {{shape: [8], range: [1, 3]}}}}"
    backends = "{onnxruntime: {precision: float16}}"
    project.write("a.case.yaml", f"{{model: {{file: net.onnx}}, inputs: {inputs}, backends: {backends}}}")
    result = project.run("--equiv-update")["onnxruntime[default]"]
    assert (result["verdict"], "the Mul node" in result["message"]) == (verdict, verdict == "error")


def test_a_provider_that_runs_nothing_is_no_pass(check):
    """This one takes only operators of its own, which these are not."""
    result = check(f"{ONNX}, providers: [azure, cpu]")
    assert result["verdict"] == "error"
    assert "AzureExecutionProvider was asked for and ran no node" in result["message"]


@pytest.mark.slow
def test_nor_is_it_in_a_search(project, check):
    check(f"{ONNX}, providers: [azure, cpu]")
    assert project.verdicts("--equiv-explore=2", "-k", "explore")["it[explore]"] == "error"


def test_session_entries_reach_the_runtime(check):
    result = check(f"{ONNX}, session_entries: {{session.disable_cpu_ep_fallback: true}}")
    assert (result["stage"], "CPU EP" in result["message"]) == ("load", True)


def test_provider_options_reach_their_provider_and_no_other(project, check):
    options = OnnxOptions(providers=["CUDAExecutionProvider", "cpu"], provider_options={"cuda": {"device_id": 1}})
    assert OnnxRuntime(options)._settings()["providers"] == {"CUDAExecutionProvider": {"device_id": "1"}, "cpu": {}}
    check(f"{ONNX}, provider_options: {{cuda: {{device_id: 1}}}}")
    assert "'provider_options' has 'cuda', which 'providers' does not list" in project.output
