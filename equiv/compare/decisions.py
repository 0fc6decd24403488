"""Which decision an output is most likely used for. The guess chooses the words of a message, and never a verdict."""

import re

import numpy as np

from equiv.records.tensors import Array
from equiv.records.tolerance import Tolerance

SCORES = re.compile(r"logit|score|prob|class|pred|label|emission|posterior|ctc", re.I)
FEATURES = re.compile(r"hidden|state|emb|feat|enc|latent|pool|wav|audio|signal|spec|mel|mask|image|box|cache", re.I)
WIDTH_UNIT = 8
"""The width of a hidden layer is nearly always a multiple of this."""


def decisions_change(flips: str) -> str:
    """To be said before a budget is offered."""
    return f"Decisions change, and a budget for the loss lets them: {flips}."


def flipped_decision(name: str, expected: Array, actual: Array) -> str:
    """Its key in a tolerance; empty if none comes out otherwise."""
    gauge = gauge_for(name, expected)
    if gauge.argmax:
        return "argmax" if (expected.argmax(-1) != actual.argmax(-1)).any() else ""
    if gauge.threshold is not None:
        return "threshold" if ((expected > gauge.threshold) != (actual > gauge.threshold)).any() else ""
    return ""


def gauge_for(name: str, values: Array) -> Tolerance:
    """With the decision that such an output is most likely used for, if any."""
    if values.dtype.kind != "f" or not values.size:
        return Tolerance(snr=1)
    if values.ndim and values.shape[-1] > 1:
        return Tolerance(snr=1, argmax=True, tie=0) if _holds_scores(name, values) else Tolerance(snr=1)
    is_probability = np.all((values >= 0) & (values <= 1))
    return Tolerance(snr=1, threshold=0.5, tie=0) if is_probability else Tolerance(snr=1)


def _holds_scores(name: str, values: Array) -> bool:
    """Along its last axis. Probabilities show it, and so may its name; failing those, its width is the only hint."""
    if values.max() <= 1:
        probabilities = values if values.min() >= 0 else np.exp(values)
        if np.allclose(probabilities.sum(-1), 1, atol=1e-3):
            return True
    if SCORES.search(name):
        return True
    return not FEATURES.search(name) and values.shape[-1] % WIDTH_UNIT != 0
