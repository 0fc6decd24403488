"""A streaming Zipformer transducer with the structure and the state layout of icefall's. The defaults are reduced."""

from collections.abc import Sequence

import torch
from lively import enliven
from sinusoids import sinusoids
from torch import Tensor, nn
from zipformer_layer import Caches, DoubleSwish, Layer

FEATURES = 80
DOWNSAMPLING = (1, 2, 4, 8, 2)
# Both count frames after the front end, which halves the rate.
CHUNK = 16
LEFT_CONTEXT = 64


class FrontEnd(nn.Module):
    """From 2n + 7 frames of features to n frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=(0, 1)),
            DoubleSwish(),
            nn.Conv2d(8, 32, 3, stride=2),
            DoubleSwish(),
            nn.Conv2d(32, width // 3, 3, stride=(1, 2)),
            DoubleSwish(),
        )
        self.project = nn.Linear(width // 3 * ((FEATURES - 3) // 4), width)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.convolutions(x.unsqueeze(1)).transpose(1, 2).flatten(2))


class Downsample(nn.Module):
    """Each group of frames becomes their mean, weighted by attention."""

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.query = nn.Parameter(torch.randn(width) * width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(x.size(0), -1, self.factor, x.size(2))
        weights = (groups * self.query).sum(dim=-1, keepdim=True).softmax(dim=2)
        return (groups * weights).sum(dim=2)


class Mix(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.tensor(0.4))

    def forward(self, earlier: Tensor, later: Tensor) -> Tensor:
        return later + (earlier - later) * self.share


class Stack(nn.Module):
    """Layers that run at a fraction of the frame rate."""

    def __init__(self, layers: list[Layer], width: int, factor: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.factor = factor
        frames, left = CHUNK // factor, LEFT_CONTEXT // factor
        self.register_buffer("distances", sinusoids(torch.arange(left + frames - 1, -frames, -1), width)[None])
        if factor > 1:
            self.downsample = Downsample(width, factor)
            self.upsample_bias = nn.Parameter(torch.randn(factor, width) * 0.1)
            self.mix = Mix()

    def forward(self, source: Tensor, caches: list[Caches]) -> tuple[Tensor, list[Caches]]:
        x = self.downsample(source) if self.factor > 1 else source
        updated = []
        for layer, before in zip(self.layers, caches, strict=True):
            x, after = layer(x, self.distances, before)
            updated.append(after)
        if self.factor > 1:
            x = self.mix(source, (x.unsqueeze(2) + self.upsample_bias).reshape(source.shape))
        return x, updated


class Encoder(nn.Module):
    def __init__(
        self,
        layers: Sequence[int] = (1, 2, 1, 1, 1),
        width: int = 48,
        attention: int = 32,
        heads: int = 4,
        feed_forward: Sequence[int] = (64, 64, 128, 128, 64),
        kernel: int = 31,
    ) -> None:
        super().__init__()
        self.width, self.attention, self.kernel = width, attention, kernel
        self.front_end = FrontEnd(width)
        self.stacks = nn.ModuleList(
            Stack([Layer(width, attention, heads, hidden, kernel) for _ in range(depth)], width, factor)
            for depth, hidden, factor in zip(layers, feed_forward, DOWNSAMPLING, strict=True)
        )
        self.skip = Mix()
        self.downsample = Downsample(width, 2)
        enliven(self)
        enliven(self.front_end, gain=1.7)  # DoubleSwish shrinks small values, which would leave all frames alike.

    def get_init_state(self) -> list[Tensor]:
        """35 tensors: for each kind of cache, one per stack, whose first axis is the layer."""
        stacks = [self.empty_caches(len(stack.layers), LEFT_CONTEXT // stack.factor) for stack in self.stacks]
        return [cache for kind in zip(*stacks, strict=True) for cache in kind]

    def empty_caches(self, layers: int, left: int) -> Caches:
        return Caches(
            torch.zeros(layers, 1, dtype=torch.int64),
            torch.zeros(layers, 1, self.width),
            torch.zeros(layers, left, 1, self.attention),
            *(torch.zeros(layers, left, 1, self.attention // 2) for _ in range(2)),
            *(torch.zeros(layers, 1, self.width, self.kernel - 1) for _ in range(2)),
        )

    def streaming_forward(self, x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        count = len(self.stacks)
        out, caches = self.run_stacks(self.front_end(x), [unstack(states[i::count]) for i in range(count)])
        return out, [cache for kind in zip(*map(restack, caches), strict=True) for cache in kind]

    def run_stacks(self, x: Tensor, caches: list[list[Caches]]) -> tuple[Tensor, list[list[Caches]]]:
        outputs, updated = [], []
        for stack, before in zip(self.stacks, caches, strict=True):
            if stack is self.stacks[-1]:
                x = self.skip(outputs[1], outputs[3])
            x, after = stack(x, before)
            outputs.append(x)
            updated.append(after)
        return self.downsample(x), updated


def unstack(stacked: list[Tensor]) -> list[Caches]:
    """From a stack's seven state tensors to each layer's caches, batch first."""
    length, average, key, value, value2, conv1, conv2 = stacked
    attention = (cache.transpose(1, 2) for cache in (key, value, value2))
    kinds = (length, average.unsqueeze(2), *attention, conv1, conv2)
    return [Caches(*(kind[layer] for kind in kinds)) for layer in range(length.size(0))]


def restack(layers: list[Caches]) -> list[Tensor]:
    length, average, key, value, value2, conv1, conv2 = map(torch.stack, zip(*layers, strict=True))
    return [length, average.squeeze(2), *(cache.transpose(1, 2) for cache in (key, value, value2)), conv1, conv2]


class Decoder(nn.Module):
    """The stateless prediction network: it sees the last two tokens."""

    def __init__(self, vocabulary: int = 500, width: int = 512) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.conv = nn.Conv1d(width, width, 2, groups=width // 4, bias=False)
        enliven(self)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.conv(self.embedding(tokens).transpose(1, 2)).relu().flatten(1)


class Joiner(nn.Module):
    def __init__(self, encoder_width: int = 384, width: int = 512, vocabulary: int = 500) -> None:
        super().__init__()
        self.from_encoder = nn.Linear(encoder_width, width)
        self.from_decoder = nn.Linear(width, width)
        self.output = nn.Linear(width, vocabulary)
        enliven(self)

    def forward(self, encoder_out: Tensor, decoder_out: Tensor) -> Tensor:
        return self.output((self.from_encoder(encoder_out) + self.from_decoder(decoder_out)).tanh())
