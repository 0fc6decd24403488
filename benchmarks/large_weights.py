"""Check a model of 2.2 GB, which ONNX must keep in external data, by both exporters. It needs about 16 GB."""

import torch

import equiv
from benchmarks import argument_parser

EXPORTERS = ("dynamo", "torchscript")


def wide(width, layers):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))


def main():
    width, layers = (8, 1) if argument_parser(__doc__).parse_args().smallest else (4096, 33)
    case = equiv.Case(
        model={"factory": wide, "args": [width, layers]},
        inputs={"x": {"shape": [1, width]}},
        schedules={"once": {"steps": 1}},
        backends={exporter: {"use": "onnxruntime", "exporter": exporter} for exporter in EXPORTERS},
    )
    for name in EXPORTERS:
        result = equiv.check(case, name, diagnose=False)
        print(f"{name}: {result.verdict} in {result.seconds:.0f} s {result.message}", flush=True)
        assert result.passed


if __name__ == "__main__":
    main()
