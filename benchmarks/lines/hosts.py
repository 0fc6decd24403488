"""Streaming models of five blocks, with a faulty module in the middle one."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.lines import faults
from benchmarks.lines.faults import WIDTH

BLOCKS = 5


class Conformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))

    def mix(self, x, cache):
        h = self.norm(x)
        scores = self.query(h) @ self.key(h).transpose(1, 2) * WIDTH**-0.5
        x = x + scores.softmax(-1) @ self.value(h)
        seen = torch.cat([cache, x.transpose(1, 2)], 2)
        return x + self.conv(seen).transpose(1, 2), seen[:, :, -2:]

    def finish(self, x):
        return self.last_norm(x + 0.5 * self.feed(x))


class GatedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(WIDTH, 2 * WIDTH, 3), nn.BatchNorm1d(2 * WIDTH)
        self.norm.running_var.uniform_(0.3, 1)
        self.excite, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def mix(self, x, cache):
        seen = torch.cat([cache, x.transpose(1, 2)], 2)
        h = F.glu(self.norm(self.conv(seen)), 1).transpose(1, 2)
        h = h * self.excite(h.mean(1, keepdim=True)).sigmoid()
        return x + h, seen[:, :, -2:]

    def finish(self, x):
        return x + F.relu(self.out(x), inplace=True) * 0.3


class Host(nn.Module):
    """Its state is a cache for each block, and then whatever the faulty module keeps."""

    def __init__(self, block, fault):
        super().__init__()
        self.front, self.head = nn.Linear(10, WIDTH), nn.Linear(WIDTH, 6)
        self.blocks = nn.ModuleList({"conformer": Conformer, "gated": GatedConv}[block]() for _ in range(BLOCKS))
        self.blocks[BLOCKS // 2].site = getattr(faults, fault)()

    def forward(self, x, *state):
        x, caches, own = self.front(x), [], state[BLOCKS:]
        for block, cache in zip(self.blocks, state, strict=False):
            x, cache = block.mix(x, cache)
            caches.append(cache)
            if hasattr(block, "site"):
                x, *own = block.site(x, *own)
            x = block.finish(x)
        return self.head(x), *caches, *own
