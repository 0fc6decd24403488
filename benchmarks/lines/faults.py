"""The corpus's faults, each amid other lines of a module that maps [1, time, WIDTH] to the same.

Those that need rare inputs, such as silence, get them from the lines before.
"""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 16


class Site(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, *state):
        h = self.before(x).tanh() * 1.5
        h, *state = self.middle(h, *state)
        return x + self.after(h * 0.75 - 0.1), *state


def wrap_around(frames):
    return F.pad(frames, (2, 1), mode="circular")


class CircularPad(Site):
    def middle(self, h):
        frames = h.transpose(1, 2)
        padded = wrap_around(frames)
        return (F.avg_pool1d(padded, 4, 1).transpose(1, 2),)


class Cube(Site):
    def middle(self, h):
        inner = h + 0.044715 * h**3
        gate = torch.tanh(0.7978845608 * inner)
        return (0.5 * h * (1 + gate),)


class GrowingCache(Site):
    def middle(self, h, cache):
        seen = torch.cat([cache, h], 1)
        kept = seen[:, -14:]
        return h + seen.mean(1, keepdim=True), kept


class IntFloorDivide(Site):
    def middle(self, h, offsets):
        buckets = offsets // 3
        bias = buckets.float() * 0.1
        return h + bias, offsets


class LeakyIntegrator(Site):
    def middle(self, h, level):
        energy = (h * h).mean(1, keepdim=True)
        level = level * 0.999995 + energy
        return h * torch.rsqrt(level + 1), level


class PhaseAccumulator(Site):
    def middle(self, h, phase):
        steps = h.sigmoid() * 0.04
        turned = (phase + steps.cumsum(1)) % 1.0
        return h * turned, turned[:, -1:]


class SumPool(Site):
    def middle(self, h):
        picture = h.unsqueeze(1)
        sums = F.avg_pool2d(picture, 3, 1, 1, divisor_override=1)
        return (h + sums.squeeze(1) / 9,)


class TracedChunkLength(Site):
    def middle(self, h):
        total = h.sum(1, keepdim=True)
        mean = total / int(h.shape[1])
        return (h - mean,)


class TracedOffset(Site):
    def middle(self, h, offset):
        start = int(offset)
        positions = torch.arange(start, start + 8).float()
        return h + positions.sin().unsqueeze(-1), offset + 8


class TransposedMatVec(Site):
    def middle(self, h):
        mixing = h[0].reshape(8, 2, 8).sum(1)
        weights = h[0].mean(1)
        scores = mixing.t() @ weights
        return (h * scores.sigmoid().unsqueeze(-1),)


class AdaptivePool(Site):
    def middle(self, h):
        frames = h.transpose(1, 2)
        halves = F.adaptive_avg_pool1d(frames, 2)
        return (h + halves.amax(-1).unsqueeze(1),)


class BoolMaskAttention(Site):
    def middle(self, h):
        heads = h.reshape(1, -1, 2, 8).transpose(1, 2)
        level = h[:, None, :, :1]
        is_speech = level > level.mean(2, keepdim=True)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_speech & is_speech.transpose(2, 3))
        return (mixed.transpose(1, 2).flatten(2),)


class DefaultRmsNorm(Site):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)

    def middle(self, h):
        quiet = h * 1e-3
        normed = self.norm(quiet)
        return (h + normed,)


class LogPower(Site):
    def middle(self, h):
        bands = h.relu()
        power = torch.log(bands * bands + 1e-10)
        return (power.clamp(min=-30) * 0.05,)


class LogSoftmax(Site):
    def middle(self, h):
        logits = h * 80
        scores = F.log_softmax(logits, -1)
        return (scores * 0.01,)
