"""Mistakes that a conversion might make, seeded into a copy of the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.verdicts.models import Attention, RmsNorm

STRUCTURAL = ("cache", "state", "padding", "mask")
NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.InstanceNorm2d, RmsNorm)
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d)
VARIANTS = {
    nn.GELU: partial(F.gelu, approximate="tanh"),
    nn.SiLU: F.hardswish,
    nn.Mish: F.silu,
    nn.ReLU: F.leaky_relu,
    nn.Sigmoid: F.hardsigmoid,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    name: str
    change: Callable[[nn.Module], object]
    """Breaks a reference's flat module in place."""


def faults(subject, module, seed) -> Iterator[Fault]:
    """Every kind of fault that the model has a place for. The seed picks the place."""

    def somewhere(kind, name, kinds, change, suits=lambda _: True):
        paths = [path for path, part in module.named_modules() if isinstance(part, kinds) and suits(part)]
        if paths:
            path = paths[(seed * 5 + len(name)) % len(paths)]
            yield Fault(kind, f"{name} in {path}", lambda flat: change(flat.get_submodule(path)))

    for eps in (1e-3, 1e-6):
        yield from somewhere("epsilon", f"epsilon {eps:g}", NORMS, lambda norm, eps=eps: setattr(norm, "eps", eps))
    yield from somewhere("activation", "a variant", tuple(VARIANTS), _vary)
    yield from somewhere("layer in fp16", "fp16", LAYERS, _narrow)
    yield from somewhere("weight", "one weight off by 1%", LAYERS, partial(_nudge, seed))
    yield from somewhere("padding", "edges repeated", (nn.Conv1d, nn.Conv2d), _repeat_edges, lambda c: any(c.padding))
    yield from somewhere("mask", "one frame of future", Attention, lambda part: part.mask.copy_(part.causal(1)))
    yield from somewhere("mask", "no mask", Attention, lambda part: part.mask.zero_())
    yield from _state_faults(subject, seed)
    yield Fault("input gain", "input 1% too loud", _arriving({0: lambda given: _louder(given[0])}))


def distortions(results, outputs, size, seed):
    """The results with a gain, an offset or noise on their outputs, each of `size` times their root mean square."""
    random = np.random.default_rng(seed)
    changes = {
        "gain": lambda y, level: y * size,
        "offset": lambda y, level: level * size,
        "noise": lambda y, level: random.standard_normal(y.shape) * level * size,
    }
    for kind, change in changes.items():
        yield kind, [step | {name: _changed(step[name], change) for name in outputs} for step in results]


def _changed(values, change):
    level = np.sqrt(np.mean(np.square(values, dtype=np.float64)))
    return (values + change(values, level)).astype(values.dtype)


def _louder(x):
    return x * 1.01 if x.is_floating_point() else x


def _state_faults(subject, seed):
    if not (names := list(subject.state)):
        return
    name = names[seed % len(names)]
    at = 1 + names.index(name)
    yield Fault("state", f"{name} dropped", _arriving({at: lambda given: given[at] * 0}))
    yield Fault("state in fp16", f"{name} in fp16", _arriving({at: lambda given: given[at].half().float()}))
    if twins := [
        1 + i for i, other in enumerate(names) if other != name and subject.state[other] == subject.state[name]
    ]:
        swap = {at: lambda given: given[twins[0]], twins[0]: lambda given: given[at]}
        yield Fault("state", f"{name} swapped", _arriving(swap))
    if axis := subject.caches.get(name):
        yield Fault("cache", f"{name} off by one", _arriving({at: lambda given: _delayed(given[at], axis)}))


def _arriving(changes):
    """Changes state on its way in, so that the fault shows only through what the step computes from it."""

    def hook(_, given):
        return tuple(changes[i](given) if i in changes else tensor for i, tensor in enumerate(given))

    return lambda flat: flat.register_forward_pre_hook(hook)


def _delayed(cache, axis):
    return cache.index_select(axis, (torch.arange(cache.shape[axis]) - 1).clamp(min=0))


def _vary(activation):
    activation.forward = VARIANTS[type(activation)]


def _narrow(layer):
    layer.weight.copy_(layer.weight.half())
    layer.register_forward_hook(lambda _, __, y: y.half().float())


def _nudge(seed, layer):
    at = torch.randint(layer.weight.numel(), (), generator=torch.Generator().manual_seed(seed))
    layer.weight.view(-1)[at] *= 1.01


def _repeat_edges(conv):
    conv.padding_mode = "replicate"
