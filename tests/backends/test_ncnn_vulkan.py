"""ncnn says where each layer ran and in what. Mesa's software device stands in for a GPU."""

import os
import platform

import numpy as np
import pytest

from equiv.backends.ncnn import Ncnn, NcnnOptions
from equiv.records.tensors import Port, Signature

pytestmark = pytest.mark.skipif(bool(Ncnn.unavailable() or Ncnn.missing_converter()), reason="needs ncnn and pnnx")

MODELS = """
    import torch

    class Recurrent(torch.nn.Module):
        def __init__(self, then):
            super().__init__()
            self.gru, self.then = torch.nn.GRU(8, 8), getattr(torch.nn, then)()

        def forward(self, x):
            return self.then(self.gru(x)[0])
"""
VULKAN = "use_vulkan_compute: true"
LINEAR = "{factory: 'torch.nn:Linear', args: [8, 8]}"


@pytest.fixture
def run(project):
    def check(model, shape, **entries):
        project.write("net.py", MODELS)
        backends = ", ".join(f"{name}: {{use: ncnn, {entry}}}" for name, entry in entries.items())
        project.write("a.case.yaml", f"{{model: {model}, inputs: {{x: {{shape: {shape}}}}}, backends: {{{backends}}}}}")
        results = project.run("--equiv-update")
        if "there is no Vulkan device" in project.output and not os.environ.get("CI"):
            pytest.skip("no Vulkan device: install mesa-vulkan-drivers and libvulkan1")
        return [results[f"{name}[default]"] for name in entries]

    return check


def ran(result):
    return result["verdict"], result["provider"], result["computed_in"]


def test_a_model_that_falls_back_to_the_cpu_is_no_pass_on_vulkan(run):
    (result,) = run("{factory: net.py:Recurrent, args: [Identity]}", [3, 1, 8], gpu=f"options: {{{VULKAN}}}")
    assert ran(result) == ("error", "CPU", "float32")
    assert "GRU" in result["message"]


def test_a_model_that_falls_back_in_part_names_both(run):
    (result,) = run("{factory: net.py:Recurrent, args: [Tanh]}", [3, 1, 8], gpu=f"options: {{{VULKAN}}}")
    assert ran(result) == ("pass", "Vulkan and CPU", "float32")


def test_the_precision_on_vulkan_is_the_one_that_the_error_shows(run):
    single, brain, unasked, unpacked = run(
        LINEAR,
        [2, 8],
        single=f"options: {{{VULKAN}}}",
        brain=f"precision: bfloat16, options: {{{VULKAN}}}",
        unasked=f"options: {{{VULKAN}, use_bf16_packed: true}}",
        unpacked=f"precision: bfloat16, options: {{{VULKAN}, use_bf16_packed: false}}",
    )
    assert ran(single) == ("pass", "Vulkan", "float32")
    assert ran(brain) == ("pass", "Vulkan", "bfloat16")
    assert ran(unasked) == ("mismatch", "Vulkan", "bfloat16")
    for result in single, brain, unasked, unpacked:
        assert (result["tensors"][0]["max_abs_error"] > 1e-4) == (result["computed_in"] == "bfloat16")
    # Whether that is bfloat16 depends on the GPU.
    assert ran(unpacked) in (("pass", "Vulkan", "bfloat16"), ("error", "Vulkan", "float32"))


def test_what_is_kept_in_float32_runs_on_the_cpu(run):
    entry = f"precision: bfloat16, keep_float32: [kept], options: {{{VULKAN}}}"
    (result,) = run("equiv.testing.models:Branches", [2, 32], gpu=entry)
    assert ran(result) == ("pass", "Vulkan and CPU", "bfloat16 and float32")
    assert [tensor["max_abs_error"] > 1e-5 for tensor in result["tensors"]] == [False, True]


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="ARM has other kernels")
@pytest.mark.parametrize(("mask", "computed_in"), [("", "bfloat16"), ("31=4", "float32")])
def test_a_layer_may_turn_a_precision_off(mask, computed_in, tmp_path):
    (tmp_path / "a.param").write_text(f"7767517\n2 2\nInput in0 0 1 in0\nReLU relu 1 1 in0 out0 {mask}\n")
    (tmp_path / "a.bin").write_bytes(bytes(4))
    signature = Signature((Port("x", "float32", (4,)),), (Port("y", "float32", (4,)),))
    session = Ncnn(NcnnOptions(), "bfloat16").load(tmp_path / "a.param", signature)
    x = np.full(4, 1.001, np.float32)
    is_exact = np.array_equal(session.run({"x": x})["y"], x)
    assert (session.execution().computed_in, is_exact) == (computed_in, computed_in == "float32")
