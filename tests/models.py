"""Models for the tests' case files."""

import os
import signal
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


class Gain(nn.Module):
    def __init__(self, gain=2.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


class Conv(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.conv = nn.Conv1d(3, channels, 3)

    def forward(self, x, cache):
        seen = torch.cat([cache, x], 2)
        return self.conv(seen), seen[:, :, -2:]

    def offline(self, x):
        return self.conv(F.pad(x, (2, 0)))

    def centred(self, x):
        return self.conv(F.pad(x, (1, 1)))


class ForgetfulConv(Conv):
    def forward(self, x, cache):
        y, kept = super().forward(x, cache)
        return y, kept * 0


class TimeMajorConv(Conv):
    """Its cache is transposed."""

    def forward(self, x, cache):
        y, kept = super().forward(x, cache.transpose(1, 2))
        return y, kept.transpose(1, 2)


class TransposeCache:
    def inputs(self, tensors):
        return {"x": tensors["x"], "memory": tensors["cache"].transpose(0, 2, 1)}

    def outputs(self, tensors):
        return {"y": tensors["y"], "next_cache": tensors["next_memory"].transpose(0, 2, 1)}


class HiddenConv(Conv):
    def clear(self):
        self.cache = torch.zeros(1, 3, 2)

    def forward(self, x):
        y, self.cache = super().forward(x, self.cache)
        return y


class WindowConv(Conv):
    def forward(self, x):
        return self.conv(x)


class Pair(nn.Module):
    def forward(self, x):
        return x + 1, x - 1


class WrongPair(nn.Module):
    def forward(self, x):
        return x + 2, x - 2


class HalfPair(nn.Module):
    def forward(self, x):
        return x + 1


class NotANumber(nn.Module):
    def forward(self, x):
        return x * float("nan")


class Zero(nn.Module):
    def forward(self, x):
        return x * 0


class Subsample(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 4, stride=4)

    def forward(self, x):
        return self.conv(x)


@dataclass
class Memory:
    fast: torch.Tensor
    slow: torch.Tensor


class Nested(nn.Module):
    def initial(self, batch):
        return {"layers": [Memory(torch.zeros(batch, 4), torch.ones(batch, 4))], "total": torch.zeros(batch, 4)}

    def forward(self, x, state):
        (memory,) = state["layers"]
        memory = Memory(memory.fast * 0.5 + x, memory.slow * 0.9 + x)
        return memory.fast - memory.slow, {"total": state["total"] + x, "layers": [memory]}


class Spread(nn.Module):
    def initial(self):
        return torch.zeros(1, 4), torch.ones(1, 4)

    def forward(self, x, a, b):
        return x + a * b, (a + x, b * 0.5)


class Growing(nn.Module):
    def forward(self, x, past):
        past = torch.cat([past, x], 1)
        return x + past.mean(1, keepdim=True), past


class Total(nn.Module):
    def forward(self, x, first, second):
        return x + first + second, first + x, second + x


class DriftingTotal(nn.Module):
    def forward(self, x, first, second):
        return x + first + second, first + x + 1, second + x + 1


def clear_first(step, inputs, outputs, state):
    return {**state, "first": torch.full((1, 4), 7.0), "x": outputs["y"] * 0.5}


class Padded(nn.Module):
    def __init__(self, filler=0.0):
        super().__init__()
        self.filler = filler

    def forward(self, x, length):
        valid = torch.arange(x.shape[1]) < length
        return torch.where(valid, x * 2, self.filler), length + 0


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x, (h, c))
        return y, h, c


class Misbehaving(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        match self.how:
            case "segfault":
                print("last words")
                os.kill(os.getpid(), signal.SIGSEGV)
            case "memory":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                print("last words")
                time.sleep(3600)
            case "exit":
                raise SystemExit(0)
            case "raise":
                raise ValueError("the user's own complaint")
            case "in place":
                return x.mul_(2) + 0
            case "random":
                return x + torch.rand_like(x)
            case "loud":
                os.write(1, b"noise\xff" * 500_000)
            case "counting":
                self.calls += 1
                return x * self.calls
        return x * 2
