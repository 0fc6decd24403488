"""Trained models, which transformers downloads by name."""

from functools import cache

import torch
from torch import nn

from benchmarks.verdicts.subjects import RATE, recording

WHISPER = "openai/whisper-tiny"


def _tokens(numbers):
    return {"shape": (1, len(numbers)), "dtype": "int64", "values": [numbers]}


# The four that start an English transcript, then some words.
WHISPER_TOKENS = _tokens([50258, 50259, 50359, 50363, 440, 2503, 295, 264, 2307, 4283, 294, 264, 5587, 11, 562, 309])
GPT_TOKENS = _tokens([464, 2106, 286, 262, 1748, 2540, 287, 35745, 11, 618, 262, 717, 25155, 5284, 287, 262])


def _whisper():
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained(WHISPER, attn_implementation="eager").eval()


def whisper_features(seed=0):
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(WHISPER)
    features = extract(recording(), sampling_rate=RATE, return_tensors="np").input_features
    return {"shape": features.shape, "values": features}


class WhisperEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = _whisper().model.encoder

    def forward(self, features):
        return self.encoder(features).last_hidden_state


class WhisperDecoder(nn.Module):
    """From tokens to logits, listening to the first five seconds of the recording."""

    def __init__(self):
        super().__init__()
        whisper = _whisper()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out
        self.register_buffer("memory", _heard().clone())

    def forward(self, tokens):
        return self.head(self.decoder(tokens, encoder_hidden_states=self.memory, use_cache=False).last_hidden_state)


@cache
def _heard():
    with torch.no_grad():
        return WhisperEncoder()(torch.from_numpy(whisper_features()["values"]))[:, :250]


class DistilGpt2(nn.Module):
    def __init__(self):
        super().__init__()
        from transformers import AutoModelForCausalLM

        self.gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

    def forward(self, tokens):
        return self.gpt(tokens, use_cache=False).logits
