import torch


class Counter(torch.nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.embedding = torch.nn.Embedding(6, 6)

    def forward(self, token, level):
        level = 0.9 * level + self.embedding(token)
        return level.tanh() * self.gain, level


def choose(step, inputs, outputs, state):
    return {"token": outputs["scores"].argmin(-1)}
