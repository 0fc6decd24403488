"""A small streaming frame classifier. Run this file to write its int8 artifact, quantized.onnx, again."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn


class FrameClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(20, 48, 5)
        self.head = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 12))

    def forward(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        seen = torch.cat([cache, x], 2)
        logits = self.head(self.conv(seen).relu().transpose(1, 2))
        return logits, (logits[..., 1] - logits[..., 0]).sigmoid(), seen[:, :, -4:]


def write_artifact(path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    torch.manual_seed(0)  # The case's seed, so that the weights are the reference's.
    model, example = FrameClassifier().eval(), (torch.zeros(1, 20, 16), torch.zeros(1, 20, 4))
    names = {"input_names": ["x", "cache"], "output_names": ["logits", "activity", "next_cache"]}
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, example, f"{folder}/float.onnx", dynamo=False, **names)
        # Signed weights can saturate on processors without VNNI, which would make the error depend on the machine.
        quantize_dynamic(f"{folder}/float.onnx", path, weight_type=QuantType.QUInt8)


if __name__ == "__main__":
    write_artifact(Path(__file__).with_suffix(".onnx"))
