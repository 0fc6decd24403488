"""A TDNN-LSTM as Kaldi's nnet3 recipes lay it out. At full size, `hidden` and `cell` are 512 and `projection` 128."""

import torch
from lively import enliven
from torch import Tensor, nn
from torch.nn import functional as F

FEATURES = 40
CONTEXT = 2
LAG = 3
DELAY = 5


class TdnnLstm(nn.Module):
    """A step takes up to `longest` frames, with two more on each side. The state is the last three frames."""

    def __init__(
        self, hidden: int = 64, cell: int = 64, projection: int = 16, classes: int = 48, longest: int = 15
    ) -> None:
        super().__init__()
        self.longest = longest
        self.tdnn = nn.Sequential(
            *(nn.Conv1d(FEATURES, hidden, 3), nn.ReLU(), nn.BatchNorm1d(hidden)),
            *(nn.Conv1d(hidden, hidden, 3), nn.ReLU(), nn.BatchNorm1d(hidden)),
        )
        self.from_input = nn.Linear(hidden, 4 * cell)
        self.from_past = nn.Linear(projection, 4 * cell, bias=False)
        self.project = nn.Linear(cell, projection, bias=False)
        self.output = nn.Linear(projection, classes)
        enliven(self)

    def initial_state(self) -> dict[str, Tensor]:
        return {"r": torch.zeros(1, LAG, self.project.out_features), "c": torch.zeros(1, LAG, self.project.in_features)}

    def forward(self, x: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        # A trace freezes the length of a loop. So the loop always covers `longest` frames, and the surplus is cut off.
        drive = self.drive(x)
        frames = drive.size(1)
        r, c = self.unroll(F.pad(drive, (0, 0, 0, self.longest))[:, : self.longest], state["r"], state["c"])
        new = {"r": r[:, :frames], "c": c[:, :frames]}
        state = {name: torch.cat([state[name], new[name]], dim=1)[:, -LAG:] for name in new}
        return self.output(new["r"]).log_softmax(dim=2), state

    def offline(self, x: Tensor) -> Tensor:
        """The definition, frame by frame, on a whole utterance."""
        x = F.pad(x.transpose(1, 2), (CONTEXT, CONTEXT + DELAY), mode="replicate").transpose(1, 2)
        past = [(torch.zeros(1, self.project.out_features), torch.zeros(1, self.project.in_features))] * LAG
        for drive in self.drive(x).unbind(1):
            past.append(self.cell(drive, *past[-LAG]))
        return self.output(torch.stack([r for r, _ in past[LAG + DELAY :]], dim=1)).log_softmax(dim=2)

    def drive(self, x: Tensor) -> Tensor:
        """The part of the gates that comes from the input."""
        return self.from_input(self.tdnn(x.transpose(1, 2)).transpose(1, 2))

    def unroll(self, drive: Tensor, r: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """Three frames in a row do not depend on each other, so they take one pass through the cell."""
        rs, cs = [], []
        for start in range(0, self.longest, LAG):
            r, c = self.cell(drive[:, start : start + LAG], r, c)
            rs.append(r)
            cs.append(c)
        return torch.cat(rs, dim=1), torch.cat(cs, dim=1)

    def cell(self, drive: Tensor, r: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        admit, keep, candidate, emit = (drive + self.from_past(r)).chunk(4, dim=-1)
        c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
        return self.project(emit.sigmoid() * c.tanh()), c
