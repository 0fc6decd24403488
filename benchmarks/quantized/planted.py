"""Small models with one badly scaled layer. In float they compute what they did without it."""

import copy
import random
from functools import partial

import torch
from torch import nn

from benchmarks.verdicts import models

FACTOR = 200.0
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
CACHE = (1, 8, 32)
# For each: the model, the shape of its input, and those of its state.
MODELS = {
    "mlp": (partial(models.mlp, 48, 6, nn.GELU, nn.LayerNorm), (1, 8, 48), {}),
    "cnn": (partial(models.cnn, (16, 16, 16), nn.ReLU, partial(nn.GroupNorm, 2)), (2, 3, 12, 12), {}),
    "transformer": (partial(models.Transformer, 32, 2), (1, 4, 32), dict.fromkeys("abcd", CACHE)),
    "conformer": (partial(models.Conformer, 32), (1, 4, 32), {"k": CACHE, "v": CACHE, "cache": (1, 32, 6)}),
    "tcn": (partial(models.Tcn, 16, nn.ReLU), (1, 16, 8), {"a": (1, 16, 2), "b": (1, 16, 4), "c": (1, 16, 4)}),
    "lstm": (partial(models.Recurrent, nn.LSTM, 32, 1, 10), (1, 6, 32), dict.fromkeys("hc", (1, 1, 32))),
}


def place(name, seed):
    layers = [path for path, part in MODELS[name][0]().named_modules() if isinstance(part, LAYERS)]
    return random.Random(seed).choice(layers)


def planted(name, seed, side):
    """One channel of the layer's `side`, its input or its output, is made huge, and scaled back where it is used."""
    model = MODELS[name][0]()
    layer = model.get_submodule(place(name, seed))
    side = "output" if getattr(layer, "groups", 1) > 1 else side
    scales = torch.ones(layer.weight.shape[side == "input"])
    scales[seed % len(scales)] = FACTOR
    spatial = [1] * (layer.weight.ndim - 2)
    with torch.no_grad():
        if side == "input":
            layer.weight /= scales.view(1, -1, *spatial)
            layer.register_forward_pre_hook(lambda _, given: given[0] * scales.view(-1, *spatial))
        else:
            layer.weight *= scales.view(-1, 1, *spatial)
            layer.bias *= scales
            layer.register_forward_hook(lambda _, __, result: result / scales.view(-1, *spatial))
    return model


def fake_quantized(name, seed, side):
    """Each layer rounds its weights and its input to 8 bits, with one scale for each."""
    model = copy.deepcopy(planted(name, seed, side))
    for layer in model.modules():
        if isinstance(layer, LAYERS):
            layer.weight.data = _rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, given: _rounded(given[0]))
    return model


def _rounded(values):
    step = values.abs().max().clamp(min=1e-12) / 127
    return (values / step).round() * step
