"""Models as their authors write them."""

import random
from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional as F


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(30, 8), nn.Embedding(2, 8)

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        return ((self.words(input_ids) + self.kinds(token_type_ids)) * attention_mask[..., None]).mean(1)

    def from_dict(self, batch):
        return self(**batch)


class Memory(nn.Module):
    """Gives (x - h + 10 c) * gain and counts `h` up and `c` down, through many signatures."""

    def forward(self, x, h, c, gain):
        return (x - h + 10 * c) * gain, h + 1, c - 1

    def keyword_only(self, x, *, gain, h, c):
        return self(x, h, c, gain)

    def wrapper(self, *args, **kwargs):
        return self(*args, **kwargs)

    def keywords(self, x, mask=None, **kwargs):
        y, h, c = self(x, kwargs["h"], kwargs["c"], kwargs["gain"])
        return {"c": c, "h": h, "y": y}

    def spread(self, x, *state, **kwargs):
        return self(x, *(state or (x, x)), 1)

    def lenient(self, x, h=0, c=0, **kwargs):
        return dict(zip(["y", "a", "b"], self(x, h, c, 1), strict=True))

    def next_keys(self, gain, x, h, c):
        y, h, c = self(x, h, c, gain)
        return {"next_c": c, "y": y, "next_h": h}


Pair = namedtuple("Pair", "low high")


class Fields(nn.Module):
    def forward(self, x):
        return Pair(x - 1, x + 1)


class Misnamed(nn.Module):
    def forward(self, x, y):
        return x.sum() + y[2]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)

    def forward(self, x, hx=None):
        return self.lstm(x, hx)

    def spread(self, x, h=None, c=None):
        y, (h, c) = self.lstm(x, None if h is None else (h, c))
        return y, h, c

    def listed(self, x, states=None, scale=2):
        y, state = self.lstm(x, None if states is None or states[0] is None else states)
        return {"states": list(state), "y": y * scale}

    def masked(self, x, mask=None, hidden_states=None):
        y = self.lstm(x)[0]
        return y, y.sigmoid() if mask is None else mask


def two_nones():
    return [None, None]


class Attending(nn.Module):
    """Its first cache starts as zeros, and its second empty."""

    def forward(self, x, last=None, kv=None):
        x = x + (0 if last is None else last)
        kv = x if kv is None else torch.cat([kv, x], 1)
        return (x @ kv.transpose(1, 2)).softmax(-1) @ kv, x[:, -1:] / 2, kv


class Primed(nn.Module):
    def forward(self, x, h=None):
        h = torch.ones_like(x) if h is None else h
        return x + h, h * x


class Filter(nn.Module):
    def forward(self, spectrum, last):
        last = spectrum + last * 0.5
        return last * spectrum, last


class Noisy(nn.Module):
    def forward(self, x, scale):
        clean = x.tanh()
        noise = torch.randn_like(x) * scale
        return clean + noise, clean


class WrongAndNoisy(Noisy):
    def forward(self, x, scale):
        noisy, clean = super().forward(x, scale)
        return noisy, clean * 2


class Dithered(nn.Module):
    def forward(self, x):
        return x + random.random()


class Counted(nn.Module):
    def forward(self, x, n, h):
        return x + h, n + 1, h * 0.5 + x


class Uncounted(nn.Module):
    def forward(self, x, h):
        return x + h, h * 0.5 + x


class Same:
    def inputs(self, tensors):
        return tensors


class Frozen(nn.Module):
    """A trace keeps the branch that the export example takes."""

    def forward(self, x):
        return x * 2 if x.shape[1] > 4 else x * 3


class Speech(nn.Module):
    def __init__(self, epsilon=1e-5):
        super().__init__()
        self.conv = nn.Conv1d(6, 16, 3, padding=1)
        self.lstm = nn.LSTM(16, 16)
        self.norm = nn.LayerNorm(16, epsilon)
        self.out = nn.Linear(16, 5)

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(F.silu(self.conv(x)).permute(2, 0, 1), (h, c))
        return self.out(self.norm(y)).softmax(-1), h, c
