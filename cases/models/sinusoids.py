import torch
from torch import Tensor


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """A row of sines and cosines for each position."""
    rates = 10_000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = positions.unsqueeze(1) * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()
