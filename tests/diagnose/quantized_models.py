import torch
from torch import nn


class Stack(nn.Module):
    """With `loud`, one output channel of `middle` is huge, and is scaled back at once."""

    def __init__(self, loud=1.0, leak=0.0):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 5)
        self.leak = leak
        self.register_buffer("scales", torch.tensor([loud] + [1.0] * 15))
        with torch.no_grad():
            self.middle.weight *= self.scales[:, None]
            self.middle.bias *= self.scales

    def forward(self, x, level):
        level = self.leak * level + self.middle(self.first(x).relu()) / self.scales
        return self.last(level), level


def rounded(values):
    step = values.abs().max() / 127
    return (values / step).round() * step


def rounded_weights(loud=1.0):
    model = Stack(loud)
    for layer in (model.first, model.middle, model.last):
        layer.weight.data = rounded(layer.weight.data)
    return model


def with_fake_quantizers(loud=1.0):
    model = Stack(loud)
    model.middle = nn.Sequential(model.middle)
    model.middle.register_forward_hook(
        lambda _, __, y: torch.fake_quantize_per_tensor_affine(y, loud / 60, 0, -128, 127)
    )
    return model


def shifted(loud=1.0):
    """Wrong, and not by quantisation."""
    model = Stack(loud)
    model.middle.weight.data += 0.01
    return model


class Forgetful(Stack):
    def forward(self, x, level):
        y, level = super().forward(x, level)
        return y, -level


def wide():
    layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    layers[0].weight.data[0] *= 400
    layers[1].weight.data[:, 0] = 0
    return nn.Sequential(layers[0], nn.Tanh(), layers[1])


class Coarse(nn.Module):
    """A loud channel, which a scale for each mends, and a loud input, which nothing does. The head hardly counts."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 256, bias=False), nn.Linear(2, 2)
        self.body.weight.data[0] *= 200
        self.body.weight.data[:, 0] = 0

    def forward(self, x):
        y = self.body(torch.cat([x[:, :1] * 0 + 60, x[:, 1:]], 1))
        return torch.cat([y[:, 3:], self.head(y[:, 1:3])], 1)


class Tied(nn.Linear):
    """Its scores lie close together."""

    def __init__(self):
        super().__init__(16, 5, bias=False)
        self.weight.data = self.weight.data[:1] + 0.02 * self.weight.data


class Padded(nn.Linear):
    """What it gives beyond each length is chaos."""

    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x, length):
        hidden = super().forward(x)
        return torch.where((torch.arange(6) < length[:, None])[..., None], hidden, (hidden * 1000).sin())


class Folded(nn.Module):
    """Exporting folds the norm, which holds the loud channel, into the convolution, and reorders the LSTM's gates."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.lstm = nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8), nn.LSTM(8, 8)
        self.norm.weight.data[0] = 300

    def forward(self, x):
        return self.lstm(self.norm(self.conv(x)).tanh().permute(2, 0, 1))[0]


class Saturating(nn.Linear):
    """Large weights of one sign meet large inputs, so that the sum of two products passes 16 bits."""

    def __init__(self):
        super().__init__(32, 8)
        self.weight.data.uniform_(0.5, 1)


class Detector(nn.Module):
    """Rows 0 and 1 are pixels, and row 2 is a score."""

    def __init__(self, step=0.0):
        super().__init__()
        self.step = step

    def forward(self, x):
        rows = x.sigmoid() * torch.tensor([640.0, 640.0, 1.0])[:, None]
        return (rows / self.step).round() * self.step if self.step else rows


class Drifting(nn.Linear):
    """It sums a signal of mean zero, which grows slowly, together with its rounding's bias, which grows fast."""

    def __init__(self):
        super().__init__(16, 16, bias=False)
        self.register_buffer("offset", self.weight.detach().sum(1) * 3)

    def forward(self, x, level):
        level = level + super().forward(x + 3) - self.offset
        return level + 0, level
