"""Random weights under which a mistake shows in the outputs."""

from torch import nn


def enliven(model: nn.Module, gain: float = 1) -> None:
    """Redraw the weights so that every layer keeps the scale of its input, and no norm is the identity.

    PyTorch's defaults shrink the signal at each layer. Attention is then nearly uniform, and a lost cache or a
    miscompiled product hardly moves the outputs.
    """
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            nn.init.normal_(module.weight, std=gain * module.weight[0].numel() ** -0.5)
        elif isinstance(module, nn.LayerNorm | nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.8, 1.2)
            nn.init.normal_(module.bias, std=0.1)
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.normal_(module.running_mean, std=0.2)
            nn.init.uniform_(module.running_var, 0.4, 0.8)
