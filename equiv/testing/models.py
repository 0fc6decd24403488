"""Small models that any runtime can hold, each with one thing that backends get wrong."""

import torch
from torch import Tensor, nn


class CachedConv(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 3)

    def forward(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        seen = torch.cat([cache, x], 2)
        return self.conv(seen).relu(), seen[:, :, -2:]


class StaleCachedConv(CachedConv):
    """Keeps the wrong frames."""

    def forward(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        seen = torch.cat([cache, x], 2)
        return self.conv(seen).relu(), seen[:, :, -3:-1]


class Awkward(nn.Module):
    """Never reads one input, returns one result twice, and returns one state as it came."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(3, 3, 1)

    def forward(self, x: Tensor, unread: Tensor, idle: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total = self.conv(total) + x
        return total, idle, total


class Tokens(nn.Module):
    """Takes indices, and counts in an integer."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, tokens: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        return self.embedding(tokens), count + 5


class Dense(nn.Module):
    """Shows float16 storage, which several runtimes turn on by default."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(32, 16)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.linear(x)
        return y


class Branches(nn.Module):
    """Each has enough weights for any quantiser to take it. `kept` reads both an input and a narrow result."""

    def __init__(self) -> None:
        super().__init__()
        self.kept = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
        self.other = nn.Linear(32, 32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.kept(x), self.kept(self.other(x))
