"""What the benchmark runs, in two halves. The constants of calibration were chosen on the tuning half alone."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.verdicts import models, trained
from benchmarks.verdicts.models import LogMel, Spectrum
from benchmarks.verdicts.subjects import (
    CASES,
    RUNTIMES,
    Subject,
    conformer,
    front_end,
    function,
    gain_control,
    operator,
    recurrent,
    silence,
    silero,
    speech,
    tcn,
    telephone,
    transformer,
)

BATCH_NORM = partial(models.batch_norm, nn.BatchNorm2d)
IMAGE = (1, 3, 24, 24)
# No half-precision Fourier transform runs in PyTorch, and the older exporter has none.
FOURIER = {"exporter": "dynamo", "precisions": ("float32", "float16")}
TRAINED = {"is_trained": True, "runtimes": ("onnxruntime",), "precisions": ("float32", "float16"), "exporter": "dynamo"}


def downloaded(name, model, x):
    return Subject(name, model, x, schedule={"steps": 1}, **TRAINED)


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
    operator("conv 3x3", partial(nn.Conv2d, 32, 32, 3, padding=1), (1, 32, 28, 28), wrong_on_arm=("ncnn",)),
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
    operator("sigmoid", nn.Sigmoid, span=(-20, 20)),
    operator("tanh near 0", nn.Tanh, span=(-2e-3, 2e-3)),
    operator("silu", nn.SiLU, span=(-12, 12)),
    operator("elu", nn.ELU),
    operator("mish", nn.Mish, span=(-6, 6)),
    operator("log softmax", partial(nn.LogSoftmax, -1), (1, 4, 500), (-4, 4), wrong_on_arm=("ncnn",)),
    operator("layer norm", partial(nn.LayerNorm, 768), (1, 8, 768)),
    operator("instance norm", partial(nn.InstanceNorm2d, 4, affine=True), (1, 4, 48, 48), (0, 1)),
    operator("linear of 1024", partial(nn.Linear, 1024, 256), (1, 6, 1024), (0, 2)),
    operator("depthwise conv", partial(nn.Conv1d, 64, 64, 15, padding=7, groups=64), (1, 64, 40)),
    operator(
        "wide conv 3x3", partial(nn.Conv2d, 64, 96, 3, padding=1), (1, 64, 20, 20), (0, 3), wrong_on_arm=("ncnn",)
    ),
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
    function("rsqrt", torch.rsqrt, span=(0.01, 50)),
    # No correct pair on Core ML: its `inverse` adds 1e-4 to the argument.
    function("reciprocal", torch.reciprocal, span=(0.1, 50), runtimes=RUNTIMES[:2]),
    function("log of a subnormal", torch.log, span=(1e-6, 3e-6), wrong_on_arm=("ncnn",)),
    front_end("stft", partial(Spectrum, 400), speech, **FOURIER),
    # Their least power is 0 in float16, and its logarithm infinite.
    front_end("log-mel", partial(LogMel, 400, 40, 1e-10), telephone, precisions=("float32",)),
    # The default exporter drops an added constant of 1e-8 or less, and the conversion would not be correct.
    front_end("stft log-mel", partial(LogMel, 400, 40, 2e-8, True), speech, exporter="dynamo", precisions=("float32",)),
    downloaded("whisper encoder", trained.WhisperEncoder, trained.whisper_features),
]

REPORTING = [
    operator("selu", nn.SELU, span=(-5, 5)),
    operator("hardsigmoid", nn.Hardsigmoid, span=(-4, 4)),
    operator("prelu", partial(nn.PReLU, 8), span=(-100, 100)),
    operator("gelu near 0", nn.GELU, span=(-0.2, 0.2), exporter="dynamo"),
    operator("softmax of channels", partial(nn.Softmax, 1), (1, 24, 40), (-3, 3)),
    operator("rms norm", partial(models.RmsNorm, 320), (1, 6, 320), exporter="dynamo"),
    operator("batch norm", partial(BATCH_NORM, 12), (1, 12, 10, 10)),
    operator("small instance norm", partial(nn.InstanceNorm2d, 8, affine=True), (1, 8, 9, 9)),
    operator("linear of 2048", partial(nn.Linear, 2048, 96), (1, 3, 2048)),
    operator("linear to three", partial(nn.Linear, 200, 3), (1, 200), schedule={"steps": 300}),
    operator("dilated conv", partial(nn.Conv1d, 48, 48, 5, padding=6, dilation=3), (1, 48, 60)),
    operator("strided conv", partial(nn.Conv2d, 16, 24, 5, 2, 2), (1, 16, 21, 21), (0, 1)),
    operator("narrowing conv 3x3", partial(nn.Conv2d, 48, 16, 3, padding=1), (1, 48, 14, 14)),
    function("gram matrix", lambda x: x @ x.transpose(1, 2), (1, 12, 300)),
    function("variance", lambda x: ((x - x.mean(2, keepdim=True)) ** 2).mean(2), (1, 20, 500), (1, 3)),
    function("root of a sum of squares", lambda x: (x[:, :4] ** 2 + x[:, 4:] ** 2).sqrt()),
    function("ceiling", lambda x: (x * 4.7).ceil() / 4.7 + x * 0.2, (1, 32, 200)),
    function("cosine", lambda x: (x * 1.7).cos() * x, span=(-9, 9)),
    front_end("stft on speech", partial(Spectrum, 320), speech, **FOURIER),
    front_end("stft on telephone", partial(Spectrum, 256), telephone, **FOURIER),
    front_end("stft log-mel on speech", partial(LogMel, 512, 64, 1e-4, True), speech, **FOURIER),
    front_end("stft log-mel on telephone", partial(LogMel, 480, 48, 1e-4, True), telephone, **FOURIER),
    front_end("log-mel on speech", partial(LogMel, 320, 32, 1e-4), speech),
    front_end("log-mel on telephone", partial(LogMel, 512, 80, 1e-4), telephone),
    front_end("log-mel on silence", partial(LogMel, 256, 24, 1e-4), silence),
    operator("gated mlp", partial(models.gated_mlp, 96, 4), (1, 5, 96), exporter="dynamo"),
    operator("tanh mlp", partial(models.mlp, 48, 6, nn.Tanh, nn.LayerNorm), (1, 3, 48)),
    operator("mobile blocks", partial(models.mobile_blocks, 16, 3), (1, 16, 12, 12)),
    operator("wave u-net", partial(models.WaveUnet, 24), (1, 1, 512)),
    transformer("narrow transformer", 48, 3),
    transformer("fused language model", 64, 2, vocabulary=500, fused=True, exporter="dynamo"),
    conformer("wide conformer", 128, gain=4.0),
    conformer("conformer on a constant", 64, source={"constant": 0.7}),
    recurrent("wide lstm", nn.LSTM, 128, 1, 12, 4),
    recurrent("slow gru", nn.GRU, 32, 2, 1, 3, steps=500),
    tcn("silu tcn", 48, nn.SiLU, steps=300),
    gain_control("faster gain control", 0.995),
    downloaded("whisper decoder", trained.WhisperDecoder, trained.WHISPER_TOKENS),
    downloaded("distilgpt2", trained.DistilGpt2, trained.GPT_TOKENS),
]

HALVES = {"tuning": TUNING, "reporting": REPORTING}
