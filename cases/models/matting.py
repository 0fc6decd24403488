"""A recurrent video matting network, after RobustVideoMatting: a ConvGRU at each of three scales."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ConvGru(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(2 * channels, 2 * channels, 3, padding=1)
        self.candidate = nn.Conv2d(2 * channels, channels, 3, padding=1)

    def forward(self, x: Tensor, h: Tensor | None) -> Tensor:
        if h is None:
            h = torch.zeros_like(x)
        reset, update = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        candidate = self.candidate(torch.cat([x, reset * h], 1)).tanh()
        return (1 - update) * h + update * candidate


class Upsampling(nn.Module):
    """Doubles the size and joins the encoder's features. Half of the channels go through the recurrence."""

    def __init__(self, coarse: int, skip: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(coarse + skip, channels, 3, padding=1)
        self.gru = ConvGru(channels // 2)

    def forward(self, x: Tensor, skip: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        x = F.interpolate(x, scale_factor=2.0, mode="bilinear")
        plain, recurrent = self.conv(torch.cat([x, skip], 1)).relu().chunk(2, 1)
        h = self.gru(recurrent, h)
        return torch.cat([plain, h], 1), h


class Matting(nn.Module):
    """From a frame, whose sides are multiples of 8, to its foreground and its alpha matte."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in ((3, 8), (8, 8), (8, 8)))
        self.bottleneck = ConvGru(8)
        self.middle = Upsampling(8, 8, 8)
        self.fine = Upsampling(8, 8, 8)
        self.head = nn.Conv2d(8, 4, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):  # The default weights would let the deepest state fade from the outputs.
                nn.init.kaiming_uniform_(layer.weight)

    def forward(
        self,
        frame: Tensor,
        r1: Tensor | None = None,
        r2: Tensor | None = None,
        r3: Tensor | None = None,
        gain: float = 0.25,
    ) -> list[Tensor]:
        half = F.hardswish(self.encoder[0](frame))
        quarter = F.hardswish(self.encoder[1](half))
        r3 = self.bottleneck(F.hardswish(self.encoder[2](quarter)), r3)
        x, r2 = self.middle(r3, quarter, r2)
        x, r1 = self.fine(x, half, r1)
        residual, alpha = F.interpolate(self.head(x), scale_factor=2.0, mode="bilinear").split([3, 1], 1)
        return [frame + gain * residual, alpha.sigmoid(), r1, r2, r3]
