"""What the benchmark runs, in two halves that share no model but the trained one, which they feed differently."""

from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.verdicts import models
from benchmarks.verdicts.models import Apply
from equiv.case import Case

CASES = Path(__file__).parents[2] / "cases"
RUNTIMES = ("onnxruntime", "ncnn", "coreml-mil")


@dataclass(frozen=True)
class Subject:
    name: str
    model: object
    x: dict
    state: dict = field(default_factory=dict)
    schedule: dict = field(default_factory=lambda: {"steps": 3})
    runtimes: tuple[str, ...] = RUNTIMES
    caches: dict[str, int] = field(default_factory=dict)
    """The time axis of each state that is a cache of past frames."""
    precisions: tuple[str, ...] = ("float32", "float16", "bfloat16")

    def case(self, seed):
        state = {name: {"shape": shape} for name, shape in self.state.items()}
        return Case(model=self.model, seed=seed, inputs={"x": self.x}, state=state, schedules={"only": self.schedule})


def operator(name, model, shape=(1, 8, 64), span=None, **keys):
    return Subject(name, model, {"shape": shape} | ({"range": span} if span else {}), **keys)


def function(name, formula, *arguments, **keys):
    return operator(name, partial(Apply, formula), *arguments, **keys)


def stream(name, model, shape, state, steps=12, source=None, **keys):
    return Subject(name, model, {"shape": shape} | (source or {}), state, {"steps": steps}, **keys)


def transformer(name, width, layers, **keys):
    state = {f"{kind}{layer}": (1, 8, width) for layer in range(layers) for kind in "kv"}
    tokens = {"dtype": "int64", "range": (0, keys["vocabulary"])} if "vocabulary" in keys else None
    model, shape = partial(models.Transformer, width, layers, **keys), (1, 4) if tokens else (1, 4, width)
    return stream(name, model, shape, state, source=tokens, caches=dict.fromkeys(state, 1))


def conformer(name, width, gain=1.0, **keys):
    state = {"k": (1, 8, width), "v": (1, 8, width), "cache": (1, width, 6)}
    model = partial(models.Conformer, width, gain)
    return stream(name, model, (1, 4, width), state, caches={"k": 1, "v": 1, "cache": 2}, **keys)


def recurrent(name, kind, width, layers, outputs, chunk, **keys):
    state = dict.fromkeys("hc" if kind is nn.LSTM else "h", (layers, 1, width))
    model = partial(models.Recurrent, kind, width, layers, outputs)
    return stream(name, model, (1, chunk, width), state, runtimes=RUNTIMES[:2], **keys)


def tcn(name, channels, activation, **keys):
    state = {"a": (1, channels, 2), "b": (1, channels, 4), "c": (1, channels, 4)}
    model = partial(models.Tcn, channels, activation)
    return stream(name, model, (1, channels, 5), state, caches=dict.fromkeys(state, 2), **keys)


def gain_control(name, decay, **keys):
    """In half precision so slow an average stalls, and is really wrong."""
    model = partial(models.GainControl, decay)
    return stream(name, model, (1, 8), {"power": (1, 8)}, 1000, precisions=("float32",), **keys)


def silero(name, source, steps):
    weights = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    model = {"factory": f"{CASES}/models/silero_vad.py:SileroVad", "weights": weights}
    schedule = {"chunk": 512, "left": 64, "steps": steps}
    return Subject(name, model, {"shape": (1, "time")} | source, dict.fromkeys("hc", (1, 128)), schedule)


BATCH_NORM = partial(models.batch_norm, nn.BatchNorm2d)
IMAGE = (1, 3, 24, 24)

TUNING = [
    operator("sigmoid near -10", nn.Sigmoid, span=(-11, -9)),
    operator("tanh", nn.Tanh, span=(-6, 6)),
    operator("gelu", nn.GELU, span=(-8, 8)),
    operator("softplus", nn.Softplus, span=(-12, 12)),
    operator("hardswish", nn.Hardswish),
    operator("softmax", partial(nn.Softmax, -1), (1, 4, 1000), (-15, 15)),
    operator("layer norm at mean 30", partial(nn.LayerNorm, 256), (1, 8, 256), (28, 32)),
    operator("group norm", partial(nn.GroupNorm, 2, 8), (1, 8, 32, 32)),
    operator("linear of 4096", partial(nn.Linear, 4096, 32), (1, 4096)),
    operator("linear to one", partial(nn.Linear, 16, 1), (1, 16), schedule={"steps": 1000}),
    operator("conv 3x3", partial(nn.Conv2d, 32, 32, 3, padding=1), (1, 32, 28, 28)),
    operator("transposed conv", partial(nn.ConvTranspose1d, 32, 8, 8, 4), (1, 32, 16)),
    function("mean of an image", lambda x: x.mean((2, 3)), (1, 3, 224, 224), (0, 1)),
    function("exp", torch.exp, span=(-10, 10)),
    function("sine", lambda x: (x * 3.1).sin(), span=(-30, 30)),
    function("floor", lambda x: (x * 7.3).floor() + x / 3, (1, 64, 256)),
    function("power", lambda x: x**0.3, span=(0.001, 100)),
    operator("log spectrum", partial(models.log_spectrum, 128), (1, 1, 1024)),
    operator("mlp", partial(models.mlp, 64, 4, nn.GELU, nn.LayerNorm), (1, 4, 64)),
    operator("cnn", partial(models.cnn, (16, 32), nn.ReLU, BATCH_NORM), IMAGE),
    transformer("transformer", 64, 2),
    transformer("language model", 32, 1, vocabulary=200, fused=True),
    conformer("loud conformer", 64, gain=30.0),
    conformer("conformer on silence", 32, source={"constant": 0}),
    recurrent("lstm", nn.LSTM, 64, 2, 20, 8),
    recurrent("long gru", nn.GRU, 16, 1, 1, 1, steps=1000),
    tcn("tcn", 32, nn.ReLU),
    gain_control("gain control on a constant", 0.99, source={"constant": 0.3}),
    silero("silero on speech", {"file": CASES / "data/speech.wav"}, 100),
]

REPORTING = [
    operator("sigmoid", nn.Sigmoid, span=(-20, 20)),
    operator("tanh near 0", nn.Tanh, span=(-2e-3, 2e-3)),
    operator("silu", nn.SiLU, span=(-12, 12)),
    operator("elu", nn.ELU),
    operator("mish", nn.Mish, span=(-6, 6)),
    operator("log softmax", partial(nn.LogSoftmax, -1), (1, 4, 500), (-4, 4)),
    operator("layer norm", partial(nn.LayerNorm, 768), (1, 8, 768)),
    operator("instance norm", partial(nn.InstanceNorm2d, 4, affine=True), (1, 4, 48, 48), (0, 1)),
    operator("linear of 1024", partial(nn.Linear, 1024, 256), (1, 6, 1024), (0, 2)),
    operator("depthwise conv", partial(nn.Conv1d, 64, 64, 15, padding=7, groups=64), (1, 64, 40)),
    operator("wide conv 3x3", partial(nn.Conv2d, 64, 96, 3, padding=1), (1, 64, 20, 20), (0, 3)),
    operator("average pool", partial(nn.AvgPool2d, 5), (1, 4, 30, 30)),
    function("sum", lambda x: x.sum(2), (1, 2, 8000)),
    function("log", torch.log, span=(0.5, 2)),
    function("running sum", lambda x: x.cumsum(2), (1, 4, 256), (0, 1)),
    function("round", lambda x: (x / 0.37).round() * 0.37 + x * 0.1, (1, 64, 256)),
    # No correct pair on ncnn: it normalises each element alone, and returns only 1 and -1.
    function("unit length", lambda x: F.normalize(x, dim=1), (1, 192), runtimes=("onnxruntime", "coreml-mil")),
    function("upsampling", lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (1, 4, 12, 12)),
    operator("long log spectrum", partial(models.log_spectrum, 400), (1, 1, 2400), (-0.5, 0.5)),
    operator("deep mlp", partial(models.mlp, 128, 8, nn.SiLU, nn.LayerNorm), (1, 2, 128)),
    operator("group norm cnn", partial(models.cnn, (16, 16, 32), nn.GELU, partial(nn.GroupNorm, 4)), IMAGE),
    transformer("deep transformer", 128, 4, fused=True),
    transformer("wide language model", 96, 2, vocabulary=1000),
    conformer("conformer", 96),
    conformer("quiet conformer", 48, source={"range": (-1e-3, 1e-3)}),
    recurrent("gru", nn.GRU, 96, 2, 30, 6),
    recurrent("long lstm", nn.LSTM, 24, 1, 1, 2, steps=1000),
    tcn("long tcn", 16, nn.GELU, steps=1000),
    gain_control("gain control", 0.999),
    silero("silero on silence", {"constant": 0}, 300),
    silero("silero on noise", {"range": (-0.3, 0.3)}, 60),
]

HALVES = {"tuning": TUNING, "reporting": REPORTING}
