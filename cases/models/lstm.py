from torch import Tensor, nn


class StreamingLstm(nn.Module):
    """A stacked LSTM under a linear head."""

    def __init__(self, features: int = 80, hidden: int = 64, layers: int = 2, classes: int = 16) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, (h, c) = self.lstm(x, (h, c))
        return self.head(y), h, c
