"""A small streaming Conformer, in one file so that a throwaway project can copy it."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LEFT, KERNEL = 144, 4, 32, 15


def feed_forward():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, WIDTH))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = feed_forward(), feed_forward()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.expand, self.project = nn.Conv1d(WIDTH, 2 * WIDTH, 1), nn.Conv1d(WIDTH, WIDTH, 1)
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, KERNEL, groups=WIDTH)

    def forward(self, x, memory, cache):
        x = x + 0.5 * self.first(x)
        now = self.norms[0](x)
        seen = torch.cat([memory, now], 1)
        parts = self.query(now), self.key(seen), self.value(seen)
        attended = F.scaled_dot_product_attention(*(part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts))
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        gated = torch.cat([cache, F.glu(self.expand(self.norms[1](x).transpose(1, 2)), 1)], 2)
        x = x + self.project(F.silu(self.depthwise(gated))).transpose(1, 2)
        return self.norms[2](x + 0.5 * self.last(x)), seen[:, -LEFT:], gated[:, :, 1 - KERNEL :]


class Conformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed = nn.Linear(80, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def initial(self):
        return [torch.zeros(shape) for _ in self.layers for shape in ((1, LEFT, WIDTH), (1, WIDTH, KERNEL - 1))]

    def forward(self, x, state):
        x, next_state = self.embed(x), []
        for layer, memory, cache in zip(self.layers, state[::2], state[1::2], strict=True):
            x, *kept = layer(x, memory, cache)
            next_state += kept
        return x, next_state


class Recurrent(nn.Module):
    """Cheap enough that a long stream measures the harness, not the model."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(80, 128, batch_first=True)

    def forward(self, x, h):
        return self.gru(x, h)
