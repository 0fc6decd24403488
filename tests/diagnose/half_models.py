import torch
from torch import nn


class Clock(nn.Module):
    """float16 cannot count its ticks above 2048. `speeds` is read by another layer too."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("speeds", torch.tensor([0.9173, 0.7071, 0.3137, 0.1291]))

    def phases(self, ticks):
        turned = ticks * self.speeds
        return turned.sin()

    def forward(self, x, ticks):
        return self.head(self.mix(x * self.speeds) * self.phases(ticks.unsqueeze(-1)))


class Norm(nn.Module):
    """Its squares overflow float16."""

    def forward(self, x):
        loud = x * 700
        return loud / (loud * loud).sum(-1, keepdim=True).sqrt()


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), norm

    def forward(self, x):
        return x + self.linear(self.norm(x))


def overflowing():
    return nn.Sequential(Block(nn.LayerNorm(16)), Block(Norm()), Block(nn.LayerNorm(16)))


class Normed(nn.Sequential):
    """A converter folds the norm into the convolution."""

    def __init__(self):
        super().__init__(nn.Conv1d(64, 64, 1), nn.BatchNorm1d(64), nn.ReLU(), nn.Conv1d(64, 64, 1))
        self[1].weight.data.uniform_(0.5, 2)
        self[3].weight.data[0, 0] = 30


class Attending(nn.Module):
    """`twice` is called twice, and `attention.out_proj` never."""

    def __init__(self):
        super().__init__()
        self.attention, self.twice, self.head = nn.MultiheadAttention(16, 2), nn.Linear(16, 16), nn.Linear(16, 7)

    def forward(self, x):
        return self.head(self.twice(self.twice(self.attention(x, x, x, need_weights=False)[0]).relu()))


class Counting(nn.Module):
    """It changes in place what a kept module gave, and takes float32 itself where float16 would overflow."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        y = self.first(x)
        y[:, 0] = self.last(x)[:, 1]
        y += x
        loud = y.float() * 700
        return self.last((loud / (loud * loud).sum(-1, keepdim=True).sqrt()).to(y.dtype))
