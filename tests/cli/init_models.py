"""Models of the kinds that a newcomer brings to `equiv init`."""

import torch
from torch import nn


class StackedLSTM(nn.Module):
    def __init__(self, hidden=12):
        super().__init__()
        self.head = nn.Linear(hidden, 3)  # Declared first, and run last.
        self.lstm = nn.LSTM(5, hidden, 2, batch_first=True)

    def forward(self, frames, h, c):
        y, (h, c) = self.lstm(frames, (h, c))
        return self.head(y), h, c


class PairedState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6)

    def forward(self, x, state):
        return self.lstm(x, state)


class OwnState(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(50, 4), nn.GRU(4, 6, batch_first=True)

    def init_state(self, batch_size):
        return {"h": torch.ones(1, batch_size, 6)}

    def forward(self, tokens, state):
        y, h = self.gru(self.embedding(tokens), state["h"])
        return y, {"h": h}


class TwoCaches(nn.Module):
    def __init__(self):
        super().__init__()
        self.near, self.far = nn.Conv1d(16, 16, 3), nn.Conv1d(16, 4, 3, dilation=4)

    def forward(self, x, a, b):
        a = torch.cat([a, x], 2)
        b = torch.cat([b, self.near(a)], 2)
        return self.far(b), a[..., -2:], b[..., -8:]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.project = 2, nn.Linear(8, 24)

    def forward(self, x, offset, k_cache, v_cache):
        q, k, v = self.project(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        k, v = torch.cat([k_cache, k], 2), torch.cat([v_cache, v], 2)
        return nn.functional.scaled_dot_product_attention(q, k, v) + offset, k, v


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(5, 7)

    def forward(self, x, h):
        h = self.cell(x, h)
        return h.relu(), h


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.layer = nn.GRU(4, 4, batch_first=True), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x, h):
        y, h = self.gru(x, h)
        return self.layer(y), h


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def reset_states(self):
        self.total = torch.zeros(2)

    def forward(self, x):
        self.total = self.total + self.linear(x).sum(1)
        return self.total


class Subsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(6, 4, 4, stride=4)

    def forward(self, x, lengths):
        return self.conv(x.transpose(1, 2)), lengths // 4


class NoLayers(nn.Module):
    def forward(self, x, gain: float, level):
        return x * gain + level, level + x.mean(1, keepdim=True)


class OnlyNaN(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x) * torch.nan


class Tagging(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds = nn.Embedding(30, 8), nn.Embedding(2, 8)

    def forward(self, input_ids, position_ids=None, attention_mask=None, *, token_type_ids, scale=1.0):
        hidden = self.words(input_ids) + self.kinds(token_type_ids)
        hidden = hidden if attention_mask is None else hidden * attention_mask[..., None]
        return {"hidden": hidden, "pooled": hidden.mean(1) * scale}


class StartsUnset(PairedState):
    def forward(self, x, memory=None, gain=1.0):
        y, memory = self.lstm(x, memory)
        return {"y": y * gain, "memory": memory}


class Opaque(nn.Module):
    """No layer tells its shapes, and many suggest wrong ones."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, 2) for width in range(20, 60))

    def forward(self, x, a, b):
        return x @ torch.ones(11, 3) + a.view(1, 1, 3), b.view(13) * 2
