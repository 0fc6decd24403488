"""Small models to convert and to break."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class CausalConv(nn.Module):
    def __init__(self, channels, width, dilation=1, groups=1):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, width, dilation=dilation, groups=groups)
        self.context = (width - 1) * dilation

    def forward(self, x, cache):
        seen = torch.cat([cache, x], 2)
        return self.conv(seen), seen[:, :, -self.context :]


class Attention(nn.Module):
    """Causal, over a cache of fixed length."""

    def __init__(self, width, chunk, context, fused):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.chunk, self.context, self.fused = chunk, context, fused
        self.register_buffer("mask", self.causal(0))

    def causal(self, reach):
        return torch.full((1, 1, self.chunk, self.context + self.chunk), -1e4).triu(self.context + 1 + reach)

    def forward(self, x, keys, values):
        keys, values = torch.cat([keys, self.key(x)], 1), torch.cat([values, self.value(x)], 1)
        q, k, v = (t.reshape(1, -1, 4, x.shape[2] // 4).transpose(1, 2) for t in (self.query(x), keys, values))
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, self.mask)
        else:
            y = (q @ k.transpose(2, 3) * 0.25 + self.mask).softmax(-1) @ v
        return self.out(y.transpose(1, 2).reshape(x.shape)), keys[:, self.chunk :], values[:, self.chunk :]


def feed_forward(width, activation):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))


def batch_norm(kind, channels):
    norm = kind(channels)
    norm.running_mean.uniform_(-0.5, 0.5)
    norm.running_var.uniform_(0.2, 2)
    return norm


class Transformer(nn.Module):
    def __init__(self, width, layers, fused=False, vocabulary=0):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width) if vocabulary else nn.Linear(width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.attentions = nn.ModuleList(Attention(width, 4, 8, fused) for _ in range(layers))
        self.feeds = nn.ModuleList(feed_forward(width, nn.GELU()) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary or width))

    def forward(self, x, *caches):
        x, kept = self.embed(x), []
        for i, (norm, attention, feed) in enumerate(zip(self.norms, self.attentions, self.feeds, strict=True)):
            y, *cache = attention(norm(x), *caches[2 * i : 2 * i + 2])
            x = x + y
            x = x + feed(x)
            kept += cache
        return self.head(x), *kept


class Conformer(nn.Module):
    def __init__(self, width, gain=1.0):
        super().__init__()
        self.gain = gain
        self.first, self.last = feed_forward(width, nn.SiLU()), feed_forward(width, nn.GELU())
        self.attention = Attention(width, 4, 8, fused=False)
        self.expand, self.conv = nn.Conv1d(width, 2 * width, 1), CausalConv(width, 7, groups=width)
        self.project = nn.Sequential(batch_norm(nn.BatchNorm1d, width), nn.SiLU(), nn.Conv1d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(self, x, keys, values, cache):
        x = x + 0.5 * self.first(x)
        y, keys, values = self.attention(self.norms[0](x) * self.gain**0.5, keys, values)
        x = x + y
        y, cache = self.conv(F.glu(self.expand(self.norms[1](x).transpose(1, 2)), 1) * self.gain, cache)
        x = x + self.project(y).transpose(1, 2)
        return self.norms[2](x + 0.5 * self.last(x)) * self.gain, keys, values, cache


class Recurrent(nn.Module):
    def __init__(self, kind, width, layers, outputs):
        super().__init__()
        self.front = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
        self.core = kind(width, width, layers, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width, outputs), nn.Sigmoid() if outputs == 1 else nn.LogSoftmax(-1))

    def forward(self, x, *state):
        y, state = self.core(self.front(x), state if len(state) > 1 else state[0])
        return self.head(y), state


class Tcn(nn.Module):
    def __init__(self, channels, activation):
        super().__init__()
        self.convs = nn.ModuleList(CausalConv(channels, 3, dilation) for dilation in (1, 2, 2))
        self.after = nn.ModuleList(nn.Sequential(batch_norm(nn.BatchNorm1d, channels), activation()) for _ in range(3))

    def forward(self, x, *caches):
        kept = []
        for conv, after, cache in zip(self.convs, self.after, caches, strict=True):
            y, cache = conv(x, cache)
            x = x + after(y)
            kept.append(cache)
        return x, *kept


class GainControl(nn.Module):
    """A slow running power, in which errors have a long time to add up."""

    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        self.filter = nn.Linear(8, 8)

    def forward(self, x, power):
        y = self.filter(x)
        power = power * self.decay + y * y * (1 - self.decay)
        return y / (power + 0.01).sqrt(), power


def cnn(channels, activation, norm):
    layers = []
    for before, after in zip((3, *channels), channels, strict=False):
        layers += [nn.Conv2d(before, after, 3, padding=1), norm(after), activation()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels[-1], 10))


def mlp(width, layers, activation, norm):
    return nn.Sequential(
        *(part for _ in range(layers) for part in (nn.Linear(width, width), norm(width), activation()))
    )


def log_spectrum(size):
    transform = nn.Conv1d(1, size, size, stride=size // 2, bias=False)
    angles = torch.outer(torch.arange(size // 2), torch.arange(size)).double() * (2 * torch.pi / size)
    transform.weight.data = (torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(size)).float()[:, None]
    return nn.Sequential(transform, Apply(lambda x: (x[:, : size // 2] ** 2 + x[:, size // 2 :] ** 2 + 1e-5).log()))


class Spectrum(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.register_buffer("window", torch.hann_window(size))

    def forward(self, audio):
        frames = torch.stft(audio, self.size, 160, window=self.window, center=False, return_complex=True)
        return torch.view_as_real(frames)


class LogMel(nn.Module):
    """Through `torch.stft` if `fourier`, and otherwise through the convolution that people write in its place."""

    def __init__(self, size, bands, least, fourier=False):
        super().__init__()
        self.bins, self.least = size // 2 + 1, least
        self.spectrum = Spectrum(size) if fourier else None
        if not fourier:
            self.transform = nn.Conv1d(1, 2 * self.bins, size, stride=160, bias=False)
            angles = torch.outer(torch.arange(self.bins), torch.arange(size)).double() * (2 * torch.pi / size)
            sines = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(size)
            self.transform.weight.data = sines.float()[:, None]
        self.register_buffer("filters", mel_filters(self.bins, bands))

    def forward(self, audio):
        if self.spectrum:
            power = (self.spectrum(audio) ** 2).sum(3)
        else:
            squares = self.transform(audio.unsqueeze(1)) ** 2
            power = squares[:, : self.bins] + squares[:, self.bins :]
        return (power.transpose(1, 2) @ self.filters + self.least).log()


def mel_filters(bins, bands):
    corners = 700 * (torch.logspace(0, math.log10(1 + 8000 / 700), bands + 2) - 1)
    hertz = torch.linspace(0, 8000, bins)[:, None]
    rising = (hertz - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - hertz) / (corners[2:] - corners[1:-1])
    return torch.minimum(rising, falling).clamp(min=0)


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.eps = 1e-5
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(2, keepdim=True) + self.eps) * self.weight


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Module):
    def __init__(self, value, gate):
        super().__init__()
        self.value, self.gate = value, gate

    def forward(self, x):
        return self.value(x) * self.gate(x)


def gated_mlp(width, layers):
    def block():
        gate = Gate(nn.Linear(width, 3 * width), nn.Sequential(nn.Linear(width, 3 * width), nn.SiLU()))
        return Residual(RmsNorm(width), gate, nn.Linear(3 * width, width))

    return nn.Sequential(*(block() for _ in range(layers)), RmsNorm(width))


def mobile_blocks(channels, layers):
    def block():
        wide = 4 * channels
        expand = nn.Conv2d(channels, wide, 1), batch_norm(nn.BatchNorm2d, wide), nn.ReLU()
        spread = nn.Conv2d(wide, wide, 3, padding=1, groups=wide), batch_norm(nn.BatchNorm2d, wide), nn.SiLU()
        excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, wide, 1), nn.Sigmoid())
        return Residual(*expand, *spread, Gate(nn.Identity(), excite), nn.Conv2d(wide, channels, 1))

    return nn.Sequential(*(block() for _ in range(layers)))


class WaveUnet(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(1, channels, 7, padding=3), nn.ReLU())
        self.down = nn.Sequential(nn.Conv1d(channels, 2 * channels, 8, 4, 2), nn.GroupNorm(4, 2 * channels), nn.Mish())
        self.up = nn.Sequential(nn.ConvTranspose1d(2 * channels, channels, 8, 4, 2), nn.ReLU())
        self.last = nn.Sequential(nn.Conv1d(2 * channels, 1, 5, padding=2), nn.Tanh())

    def forward(self, audio):
        x = self.first(audio)
        return self.last(torch.cat([x, self.up(self.down(x))], 1))
