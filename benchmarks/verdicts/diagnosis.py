"""How often a diagnosis names the module of a seeded fault, in a variant or in code that runs only under export."""

import random
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import equiv
from benchmarks import argument_parser

BACKENDS = {
    "onnxruntime": {},
    "onnxruntime-torchscript": {"use": "onnxruntime", "exporter": "torchscript"},
    "ncnn": {},
    "coreml-mil": {},
}
ORIGINS = ("variant", "export")
WIDTH, BLOCKS, FAULTS = 32, 3, 42
LEAST_CAUGHT, LEAST_NAMED = 0.95, 0.9


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.scale = WIDTH**-0.5

    def forward(self, x):
        scores = self.query(x) @ self.key(x).transpose(1, 2) * self.scale
        return self.out(scores.softmax(-1) @ self.value(x))


class CachedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3)
        self.after = nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(WIDTH, WIDTH, 1))
        self.start = 6

    def forward(self, x, cache):
        seen = torch.cat([cache, x.transpose(1, 2)], 2)
        return self.after(self.conv(seen)).transpose(1, 2), seen[:, :, self.start : self.start + 2]


class Block(nn.Module):
    """With a module that is called three times, a tuple, an in-place operator, and code between the modules."""

    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.conv = nn.LayerNorm(WIDTH), Attention(), CachedConv()
        self.feed = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.share = 0.5

    def forward(self, x, cache):
        x = x + self.share * self.attention(self.norm(x))
        y, cache = self.conv(self.norm(x), cache)
        x = x + y
        return x + self.feed(self.norm(x)), cache


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Linear(16, WIDTH), nn.SiLU())
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x, *caches):
        x, kept = self.front(x), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, cache)
            kept.append(cache)
        return self.head(x), *kept


def one_weight_off(layer):
    weight = layer.weight.detach().clone()
    weight.view(-1)[weight.abs().argmax()] *= 1.1
    return {"weight": weight}


LAYERS = (nn.Linear, nn.Conv1d)
# The modules that each kind of fault suits, and the attributes that it replaces.
KINDS = {
    "one weight off by 10%": (LAYERS, one_weight_off),
    "weights in fp16": (LAYERS, lambda layer: {"weight": layer.weight.detach().half().float()}),
    "gain off by 0.1%": (LAYERS, lambda layer: {"weight": layer.weight.detach() * 1.001}),
    "no bias": (nn.Conv1d, lambda layer: {"bias": torch.zeros_like(layer.bias)}),
    "epsilon 1e-3": (nn.LayerNorm, lambda _: {"eps": 1e-3}),
    "sigmoid GELU": (nn.GELU, lambda _: {"formula": lambda x: x * torch.sigmoid(1.702 * x)}),
    "leaky ReLU": (nn.ReLU, lambda _: {"formula": F.leaky_relu}),
    "hard SiLU": (nn.SiLU, lambda _: {"formula": F.hardswish}),
    "scores not scaled": (Attention, lambda _: {"scale": 0.9}),
    "cache off by one": (CachedConv, lambda _: {"start": 5}),
    "residual off by 1%": (Block, lambda _: {"share": 0.505}),
}


def draw_faults():
    """The kinds take turns, each at a place that it has not had yet."""
    chance, modules = random.Random(0), dict(Deep().named_modules())
    places = {kind: [path for path in modules if isinstance(modules[path], KINDS[kind][0])] for kind in KINDS}
    turns = [(turn, path, kind) for kind, at in places.items() for turn, path in enumerate(chance.sample(at, len(at)))]
    return [(path, kind) for _, path, kind in sorted(turns, key=lambda fault: fault[0])[:FAULTS]]


def seed_fault(model, path, kind, origin):
    """With the origin "export", it is there only while the model is exported."""
    module = model.get_submodule(path)
    changes = KINDS[kind][1](module)

    class Faulty(type(module)):
        def forward(self, *arguments):
            if origin == "export" and not (torch.jit.is_tracing() or torch.compiler.is_exporting()):
                return super().forward(*arguments)
            with mock.patch.dict(vars(self), changes):
                return changes.get("formula", super().forward)(*arguments)

    # pnnx rebuilds a layer that it knows by class from its attributes, and would not see the fault.
    Faulty.__qualname__ = "Faulty"
    module.__class__ = Faulty
    return model


def faulty_deep(path, kind, origin):
    return seed_fault(Deep(), path, kind, origin)


def by_name(factory, *arguments):
    """As in a case file. A pickled class would make every runtime's worker import torch."""
    return {"factory": f"{Path(__file__).absolute()}:{factory.__name__}", "args": list(arguments)}


def deep_case(backend, reference=None, **options):
    state = {f"cache{block}": {"shape": [1, WIDTH, 2]} for block in range(BLOCKS)}
    backends = {backend: BACKENDS[backend] | options}
    return equiv.Case(
        model=reference or by_name(Deep), inputs={"x": {"shape": [1, 6, 16]}}, state=state, backends=backends
    )


# Neither a fresh runtime nor the runs with other options bear on the place, and they take most of the time.
@mock.patch("equiv.runner.CaseRunner.retire_runtime", mock.Mock())
@mock.patch("equiv.diagnose.mismatch.try_out", mock.Mock(return_value=False))
def place(backend, origin, faults):
    assert equiv.check(deep_case(backend), backend).passed, "the model must pass without a fault"
    caught = named = 0
    for path, kind in faults:
        faulty = by_name(faulty_deep, path, kind, origin)
        case = deep_case(backend, faulty) if origin == "export" else deep_case(backend, model=faulty)
        result = equiv.check(case, backend)
        is_named = result.verdict == "mismatch" and result.diagnosis.module == path
        caught, named = caught + (result.verdict == "mismatch"), named + is_named
        print(f"  {kind} in {path}:", "named" if is_named else f"{result.verdict}, {result.diagnosis}", flush=True)
    print(f"{backend}, {origin}: {len(faults)} seeded, {caught} mismatch, {named} named exactly", flush=True)
    return caught >= LEAST_CAUGHT * len(faults) and named >= LEAST_NAMED * caught


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--origin", nargs="+", choices=ORIGINS, default=ORIGINS)
    given = parser.parse_args()
    if given.smallest:
        return place("onnxruntime-torchscript", "variant", draw_faults()[:1])
    outcomes = [place(backend, origin, draw_faults()) for origin in given.origin for backend in given.backend]
    return all(outcomes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
