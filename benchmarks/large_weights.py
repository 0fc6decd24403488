"""Checks a model of 2.2 GB, which ONNX must keep in external data, by both exporters. It needs about 16 GB of memory.

Run: python benchmarks/large_weights.py
"""

import torch

import equiv

WIDTH, LAYERS = 4096, 33


def wide():
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


backends = {exporter: {"use": "onnxruntime", "exporter": exporter} for exporter in ("dynamo", "torchscript")}
case = equiv.Case(model=wide, inputs={"x": {"shape": [1, WIDTH]}}, schedules={"once": {"steps": 1}}, backends=backends)
for name in backends:
    result = equiv.check(case, name, diagnose=False)
    print(f"{name}: {result.verdict} in {result.seconds:.0f} s {result.message}", flush=True)
    assert result.passed
