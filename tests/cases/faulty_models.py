"""The example models, each with one mistake. The tests copy this file to sit beside them."""

import torch
from matting import Matting
from silero_vad import SileroVad
from tdnn_lstm import TdnnLstm
from translator import Translator
from zipformer_ncnn import NcnnEncoder


class SileroWithHalfState(SileroVad):
    def forward(self, audio, h, c):
        return super().forward(audio, h.half().float(), c.half().float())


class ZipformerWithoutKeyCache(NcnnEncoder):
    def __init__(self):
        super().__init__()
        for stack in self.stacks:
            for layer in stack.layers:
                layer.register_forward_hook(lambda _, given, got: (got[0], got[1]._replace(key=given[2].key)))


class TranslatorWithRestartingPositions(Translator):
    def __init__(self):
        super().__init__()
        self.target_embedding.register_forward_pre_hook(lambda _, given: (given[0], given[1] - given[1][:1]))


class TdnnLstmReadingLastFrame(TdnnLstm):
    def unroll(self, drive, r, c):
        frames = [(r[:, -1:], c[:, -1:])]
        for frame in range(self.longest):
            frames.append(self.cell(drive[:, frame : frame + 1], *frames[-1]))
        return tuple(torch.cat(kind, dim=1) for kind in zip(*frames[1:], strict=True))


class MattingWithoutDeepestState(Matting):
    def forward(self, frame, r1=None, r2=None, r3=None):
        return [*super().forward(frame, r1, r2, r3)[:-1], r3 * 0.5]
