"""Silero VAD at 16 kHz. Parameters are named as in the vendor's `silero_vad_16k.safetensors`."""

from torch import Tensor, nn
from torch.nn import functional as F

BINS = 129
WIDTH = 128


class LstmCell(nn.LSTMCell):
    """Written out in gates, since ncnn has no LSTMCell layer."""

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        gates = F.linear(x, self.weight_ih, self.bias_ih) + F.linear(h, self.weight_hh, self.bias_hh)
        admit, keep, candidate, emit = gates.chunk(4, dim=1)
        c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * c.tanh(), c


class SileroVad(nn.Module):
    """From 64 samples of left context and 512 new ones to the probability of speech."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 2 * BINS, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(BINS, WIDTH, 3, padding=1)
        self.conv2 = nn.Conv1d(WIDTH, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, WIDTH, 3, padding=1)
        self.lstm_cell = LstmCell(WIDTH, WIDTH)
        self.final_conv = nn.Conv1d(WIDTH, 1, 1)

    def forward(self, audio: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spectrum = self.stft_conv(F.pad(audio.unsqueeze(1), (0, 64), mode="reflect"))
        real, imaginary = spectrum.chunk(2, dim=1)
        x = (real * real + imaginary * imaginary).sqrt()
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = conv(x).relu()
        h, c = self.lstm_cell(x.flatten(1), h, c)
        return self.final_conv(h.relu().unsqueeze(2)).sigmoid().flatten(1), h, c
