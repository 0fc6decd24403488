import torch
from torch import Tensor, nn


class CausalConv(nn.Conv1d):
    """A convolution that reads its left context from a cache, in place of padding."""

    def forward(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([cache, x], dim=2)
        context = self.dilation[0] * (self.kernel_size[0] - 1)
        return super().forward(window), window[:, :, -context:]


class CachedConv(nn.Module):
    """Two causal convolutions, the second dilated and residual."""

    def __init__(self, features: int = 16, channels: int = 32) -> None:
        super().__init__()
        self.near = CausalConv(features, channels, kernel_size=3)
        self.far = CausalConv(channels, channels, kernel_size=3, dilation=4)

    def forward(self, x: Tensor, near_cache: Tensor, far_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, near_cache = self.near(x, near_cache)
        y, far_cache = self.far(x.relu(), far_cache)
        return x + y, near_cache, far_cache
