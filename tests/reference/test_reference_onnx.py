"""An ONNX file as the reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import written_models as models
from torch import nn
from torch.utils._pytree import tree_leaves

from equiv.reference.onnx import OnnxModule
from equiv.reference.onnx.rounding import ANALOGUES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SPEECH = """
    model: {file: speech.onnx}
    inputs: {x: {shape: [1, 6, time]}}
    state: {c: {shape: [1, 1, 16]}, h: {shape: [1, 1, 16]}}
    outputs: scores
    schedules: {steady: {chunk: 5, steps: 3}}
"""
HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'


def export_speech(path, **arguments):
    torch.manual_seed(0)
    example = torch.zeros(1, 6, 5), torch.zeros(1, 1, 16), torch.zeros(1, 1, 16)
    names = {"input_names": ["input.1", "h", "c"], "output_names": ["posteriors", "hn", "cn"]}
    torch.onnx.export(models.Speech(**arguments).eval(), example, path, dynamo=False, **names)


def save(path, graph):
    onnx.save(onnx.parser.parse_model(HEADER + graph), path)
    return path


def test_a_file_against_its_other_forms(project):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    export_speech(project.path / "speech.onnx")
    export_speech(project.path / "epsilon.onnx", epsilon=1e-6)
    quantize_dynamic(project.path / "speech.onnx", project.path / "int8.onnx", weight_type=QuantType.QUInt8)
    backends = """
    backends:
      onnxruntime:
      ncnn:
      half: {use: ncnn, precision: float16}
      budgeted: {use: onnxruntime, artifact: int8.onnx, tolerance: {"*": {snr: 25}}}
      int8: {use: onnxruntime, artifact: int8.onnx}
      epsilon: {use: onnxruntime, artifact: epsilon.onnx}
      coreml-mil:
    """
    project.write("a.case.yaml", SPEECH + backends)
    results = project.run("--equiv-update")
    failing = {name: result["verdict"] for name, result in results.items() if result["verdict"] != "pass"}
    assert failing == {"int8[steady]": "mismatch", "epsilon[steady]": "mismatch", "coreml-mil[steady]": "error"}
    assert [(t["name"], t["passed"]) for t in results["epsilon[steady]"]["tensors"]] == [
        ("scores", False),
        ("h", True),
        ("c", True),
    ]
    assert "coreml-mil cannot convert an ONNX file" in results["coreml-mil[steady]"]["message"]
    assert not results["onnxruntime[steady]"]["warnings"]

    searched = project.verdicts("--equiv-explore=2", "-k", "explore and (onnxruntime or epsilon)")
    assert searched == {"onnxruntime[explore]": "pass", "epsilon[explore]": "mismatch"}
    export_speech(project.path / "speech.onnx", epsilon=1e-6)
    assert "The weights are not bit for bit" in project.run("-k", "torch")["torch[steady]"]["message"]


def test_node_by_node_gives_what_the_file_gives(tmp_path):
    graph = """
        g (float[2, 4] x, int64 n) => (float[2, 4] total, float[N, 2, 4] each, float[2, 4] chosen) {
            total, each = Loop (n, , x) <body = b (int64 i, bool go, float[2, 4] sum) => (bool on, next, scanned) {
                on = Identity(go)
                next = Add(sum, x)
                scanned = com.microsoft.FastGelu(next)
            }>
            two = Constant <value_int = 2> ()
            is_long = Greater(n, two)
            chosen = If (is_long) <then_branch = t () => (a) {a = Softmax(x)}, else_branch = e () => (b) {b = Neg(x)}>
        }
    """
    path, x = save(tmp_path / "m.onnx", graph), torch.randn(2, 4)
    for trips in 1, 3:
        expected = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy(), "n": np.array(trips)})
        for actual, values in zip(OnnxModule(path, for_calibration=True)(x, trips).values(), expected, strict=True):
            np.testing.assert_array_equal(actual.numpy(), values, strict=True)


@pytest.mark.parametrize(
    ("graph", "keys", "said"),
    [
        ("{y = RandomNormalLike(x)}", "inputs: {x: {shape: [2]}}", "draws random numbers in its RandomNormalLike node"),
        ("{y = Neg(x)}", "inputs: {x: {shape: [3]}}", "m.onnx does not run on x [3]; check each 'shape'"),
        ("{y = Neg(x)}", "inputs: {x: {shape: [2]}, z: {shape: [2]}}", "forward takes: (x)"),
        ("{y = Nothing(x)}", "inputs: {x: {shape: [2]}}", "ONNX Runtime cannot load m.onnx"),
    ],
)
def test_a_file_that_cannot_serve_says_why(check_text, tmp_path, graph, keys, said):
    save(tmp_path / "m.onnx", f"g (float[2] x) => (float[2] y) {graph}")
    result = check_text(f"{{model: m.onnx, {keys}}}")
    assert result.verdict == "error"
    assert result.message.startswith("a.case.yaml:1: model: ")
    assert said in result.message


def test_weights_beside_the_file_go_with_it_and_an_edit_to_them_shows(project):
    export_speech(project.path / "whole.onnx")
    model = onnx.load(project.path / "whole.onnx")
    onnx.save(model, project.path / "speech.onnx", save_as_external_data=True, location="weights.bin")
    project.write("a.case.yaml", SPEECH + "    backends: [onnxruntime]")
    assert list(project.verdicts("--equiv-update").values()) == ["pass"] * 2
    (project.path / "weights.bin").write_bytes((np.fromfile(project.path / "weights.bin", "f4") * 1.5).tobytes())
    assert project.verdicts()["torch[steady]"] == "mismatch"
    assert list(project.verdicts("--equiv-update").values()) == ["pass"] * 2


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(4, 4, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
            nn.InstanceNorm2d(4),
            nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.Conv2d(6, 6, 2, padding="same"),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(6, 8),
            nn.LayerNorm(8),
        )
        self.recurrent = nn.ModuleList([nn.LSTM(8, 4, bidirectional=True), nn.GRU(8, 8), nn.RNN(8, 8)])

    def forward(self, x):
        y = self.image(x)[:, None]
        for layer in self.recurrent:
            y = layer(y)[0]
        return y.cumsum(0).softmax(-1).sum(1).logsumexp(0), y.norm(dim=2).mean()


def test_each_analogue_follows_its_operator(tmp_path, monkeypatch):
    """One that did not would be passed over in silence, and the floors would be off."""
    seen = set()

    def compare(operator, attributes, arguments, results):
        if operator in ANALOGUES:
            seen.add(operator)
            tensors = [None if value is None else torch.tensor(value) for value in arguments]
            like = tree_leaves(ANALOGUES[operator](attributes, results[0].shape, *tensors))
            for result, tensor in zip(results, like, strict=True):
                np.testing.assert_allclose(tensor.reshape(result.shape), result, atol=1e-4, err_msg=operator)
        return results

    x = torch.randn(2, 4, 9, 8)
    torch.onnx.export(Layers().eval(), (x,), tmp_path / "m.onnx", dynamo=False)
    monkeypatch.setattr("equiv.reference.onnx.nodes.disturbed", compare)
    OnnxModule(tmp_path / "m.onnx", for_calibration=True)(x)
    assert seen >= {"Conv", "ConvTranspose", "Gemm", "Resize", "LSTM", "GRU", "RNN", "LayerNormalization", "ReduceSum"}
