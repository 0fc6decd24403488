"""A model with its inputs, and ways to make one."""

import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.verdicts import models
from benchmarks.verdicts.models import Apply
from equiv.case import Case

CASES = Path(__file__).parents[2] / "cases"
RUNTIMES = ("onnxruntime", "ncnn", "coreml-mil")
RATE = 16000


@dataclass(frozen=True)
class Subject:
    name: str
    model: object
    x: dict | Callable[[int], dict]
    """The input, or a function from the seed to it."""
    state: dict = field(default_factory=dict)
    schedule: dict = field(default_factory=lambda: {"steps": 3})
    runtimes: tuple[str, ...] = RUNTIMES
    caches: dict[str, int] = field(default_factory=dict)
    """The time axis of each state that is a cache of past frames."""
    precisions: tuple[str, ...] = ("float32", "float16", "bfloat16")
    exporter: str = "torchscript"
    """The older ONNX exporter unless a subject asks for the default one, which takes a hundred times as long."""
    is_trained: bool = False
    """It has to be downloaded, and no seed changes it."""
    wrong_on_arm: tuple[str, ...] = ()
    """The runtimes that really get it wrong on ARM in float16."""

    def case(self, seed):
        state = {name: {"shape": shape} for name, shape in self.state.items()}
        x = self.x(seed) if callable(self.x) else self.x
        return Case(model=self.model, seed=seed, inputs={"x": x}, state=state, schedules={"only": self.schedule})


def operator(name, model, shape=(1, 8, 64), span=None, **keys):
    return Subject(name, model, {"shape": shape} | ({"range": span} if span else {}), **keys)


def function(name, formula, *arguments, **keys):
    return operator(name, partial(Apply, formula), *arguments, **keys)


def stream(name, model, shape, state, steps=12, source=None, **keys):
    return Subject(name, model, {"shape": shape} | (source or {}), state, {"steps": steps}, **keys)


def transformer(name, width, layers, exporter="torchscript", **keys):
    state = {f"{kind}{layer}": (1, 8, width) for layer in range(layers) for kind in "kv"}
    tokens = {"dtype": "int64", "range": (0, keys["vocabulary"])} if "vocabulary" in keys else None
    model, shape = partial(models.Transformer, width, layers, **keys), (1, 4) if tokens else (1, 4, width)
    return stream(name, model, shape, state, source=tokens, caches=dict.fromkeys(state, 1), exporter=exporter)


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


def front_end(name, model, audio, **keys):
    return Subject(name, model, audio, schedule={"chunk": 4000, "steps": 4}, **keys)


def recording():
    with wave.open(str(CASES / "data/speech.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15


def speech(seed, cutoff=None):
    """A second of the recording, from where the seed says. Nothing is left above `cutoff` hertz."""
    samples = recording()
    if cutoff:
        spectrum = np.fft.rfft(samples)
        spectrum[np.fft.rfftfreq(len(samples), 1 / RATE) > cutoff] = 0
        samples = np.fft.irfft(spectrum, len(samples))
    start = RATE * (seed % 3) + 5000
    return {"shape": (1, "time"), "values": samples[None, start : start + RATE].astype(np.float32)}


def telephone(seed):
    return speech(seed, cutoff=3400)


def silence(seed):
    return {"shape": (1, "time"), "constant": 0}
