"""One Zipformer layer. Activations are [batch, time, width]."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

POSITION_WIDTH = 4


class Caches(NamedTuple):
    length: Tensor
    average: Tensor
    key: Tensor
    value: Tensor
    value2: Tensor
    conv1: Tensor
    conv2: Tensor


class DoubleSwish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * (x - 1).sigmoid()


class RunningMean(nn.Module):
    """The mean of all frames so far."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, length: Tensor, average: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        frames = x.size(1)
        before = length.reshape(-1, 1, 1)
        counts = before + torch.arange(1, frames + 1, dtype=length.dtype).unsqueeze(1)
        means = (x.cumsum(dim=1) + average * before) / counts
        return self.project(means), length + frames, means[:, -1:]


class CachedValues(nn.Module):
    """Applies attention weights to values of its own."""

    def __init__(self, width: int, value_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.value = nn.Linear(width, value_width, bias=False)
        self.project = nn.Linear(value_width, width)

    def forward(self, x: Tensor, weights: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.cat([cache, self.value(x)], dim=1)
        mixed = (weights @ split_heads(values, self.heads)).transpose(1, 2)
        return self.project(mixed.flatten(2)), values[:, x.size(1) :]


class AttentionWeights(nn.Module):
    """Weights over the cached and the new frames, from their content and their distance."""

    def __init__(self, width: int, attention: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (attention // heads) ** -0.5
        self.query = nn.Linear(width, attention)
        self.key = nn.Linear(width, attention)
        self.position_query = nn.Linear(width, heads * POSITION_WIDTH)
        self.position_key = nn.Linear(width, heads * POSITION_WIDTH, bias=False)

    def forward(self, x: Tensor, distances: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        keys = torch.cat([cache, self.key(x)], dim=1)
        by_content = self.scores(self.query(x) * self.scale, keys)
        by_distance = self.scores(self.position_query(x), self.position_key(distances))
        return (by_content + self.per_key(by_distance)).softmax(dim=-1), keys[:, x.size(1) :]

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return split_heads(queries, self.heads) @ split_heads(keys, self.heads).transpose(2, 3)

    def per_key(self, by_distance: Tensor) -> Tensor:
        """From a column for each distance to a column for each key: every row starts one column earlier."""
        batch, heads, frames, distances = by_distance.shape
        columns = torch.arange(frames - 1, -1, -1).unsqueeze(1) + torch.arange(distances - frames + 1)
        return by_distance.gather(3, columns.expand(batch, heads, -1, -1))


class CausalConvolution(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * width)
        self.depthwise = nn.Conv1d(width, width, kernel, groups=width)
        self.project = nn.Sequential(DoubleSwish(), nn.Linear(width, width))

    def forward(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([cache, F.glu(self.expand(x)).transpose(1, 2)], dim=-1)
        return self.project(self.depthwise(window).transpose(1, 2)), window[..., x.size(1) :]


class Layer(nn.Module):
    def __init__(self, width: int, attention: int, heads: int, feed_forward: int, kernel: int) -> None:
        super().__init__()
        self.feed_forward1, self.feed_forward2, self.feed_forward3 = (
            nn.Sequential(nn.Linear(width, feed_forward), DoubleSwish(), nn.Linear(feed_forward, width))
            for _ in range(3)
        )
        self.pooling = RunningMean(width)
        self.attention = AttentionWeights(width, attention, heads)
        self.values1, self.values2 = (CachedValues(width, attention // 2, heads) for _ in range(2))
        self.conv1, self.conv2 = (CausalConvolution(width, kernel) for _ in range(2))
        self.bypass_scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, source: Tensor, distances: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        x = source + self.feed_forward1(source)
        pooled, length, average = self.pooling(x, caches.length, caches.average)
        x = x + pooled

        weights, key = self.attention(x, distances, caches.key)
        attended, value = self.values1(x, weights, caches.value)
        x = x + attended
        convolved, conv1 = self.conv1(x, caches.conv1)
        x = x + convolved
        x = x + self.feed_forward2(x)

        attended, value2 = self.values2(x, weights, caches.value2)
        x = x + attended
        convolved, conv2 = self.conv2(x, caches.conv2)
        x = x + convolved
        x = x + self.feed_forward3(x)

        x = x * ((x * x).mean(dim=-1, keepdim=True) + 0.25).rsqrt()
        return source + (x - source) * self.bypass_scale, Caches(length, average, key, value, value2, conv1, conv2)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:-1], heads, -1).transpose(1, 2)
