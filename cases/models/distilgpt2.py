"""distilgpt2 from Hugging Face, with its cache as plain tensors."""

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache


class DistilGpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

    def empty_cache(self) -> list[list[Tensor]]:
        layers, heads, width = self.gpt.config.n_layer, self.gpt.config.n_head, self.gpt.config.n_embd
        return [[torch.zeros(1, heads, 0, width // heads) for _ in range(2)] for _ in range(layers)]

    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor, past: list) -> tuple[Tensor, list]:
        cache = DynamicCache(past)  # It is no pytree and is changed in place, so it stays inside the step.
        logits = self.gpt(tokens, cache, position_ids=positions, attention_mask=causal(mask, tokens.size(1))).logits
        return logits, [[layer.keys, layer.values] for layer in cache.layers]


def causal(mask: Tensor, queries: int) -> Tensor:
    """The additive mask. Left to build it, transformers calls `new_ones`, which coremltools does not convert."""
    keys = torch.arange(mask.size(1))
    visible = (keys <= keys[-queries:].unsqueeze(1)).float() * mask.float()
    return (1.0 - visible[None, None]) * torch.finfo(torch.float32).min


def greedy(step: int, inputs: dict, outputs: dict[str, Tensor], state: dict) -> dict[str, Tensor]:
    return {"tokens": outputs["logits"][:, -1:].argmax(dim=2)}
