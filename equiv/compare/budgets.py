"""Budgets for lossy models, which judge a tensor as a whole. Each gives the share of it that one step used."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from equiv.compare.limits import Limit
from equiv.compare.measure import MASK, blocks
from equiv.records.errors import CaseError
from equiv.records.tensors import Array
from equiv.records.tolerance import Tolerance


class Use(NamedTuple):
    ratio: float
    """Above 1 fails."""
    problem: str = ""


def outliers(ratios: Array, count: int, share: float) -> Use:
    """The worst ratio that is left once the allowed share of `count` elements is set aside."""
    kept = ratios.size - 1 - math.floor(share * count + 1e-9)
    over = np.count_nonzero(ratios > 1) / max(count, 1)
    return Use(float(np.partition(ratios, kept)[kept]), f"{over:.2%} of elements over the limit, {share:.2%} allowed")


def similarity(expected: Array, actual: Array, tolerance: Tolerance) -> Iterator[Use]:
    if tolerance.snr is None and tolerance.cosine is None:
        return
    signal, noise, power, product = _powers(expected, actual)
    if tolerance.snr is not None:
        relative = math.sqrt(noise / signal) if signal else math.inf if noise else 0.0
        snr = -20 * math.log10(relative) if relative else math.inf
        yield Use(relative * 10 ** (tolerance.snr / 20), f"SNR {snr:.1f} dB, {tolerance.snr:g} dB required")
    if tolerance.cosine is not None:
        cosine = product / math.sqrt(signal) / math.sqrt(power) if signal and power else float(not noise)
        ratio = max(1 - cosine, 0) / (1 - tolerance.cosine)
        yield Use(ratio, f"cosine similarity {cosine:.6f}, {tolerance.cosine:g} required")


def _powers(expected: Array, actual: Array) -> list[float]:
    """Sums of expected², error², actual² and expected * actual, without the masks that both sides agree on."""
    sums = np.zeros(4)
    for _, wanted, got in blocks(expected, actual):
        masked = (wanted <= MASK) & (np.abs(got / wanted - 1) < 0.01)
        kept = np.isfinite(wanted) & ~masked
        x, y = wanted[kept].astype(np.float64), got[kept].astype(np.float64)
        sums += x @ x, (y - x) @ (y - x), y @ y, x @ y
    return [float(total) for total in sums]


def decisions(name: str, expected: Array, actual: Array, tolerance: Tolerance, limit: Limit) -> Iterator[Use]:
    """Only the reference's own margin excuses another decision: the size of the backend's error never does."""
    if not tolerance.decides:
        return
    expected, actual = (np.atleast_1d(x).astype(np.float64) for x in (expected, actual))
    limits = limit.of(expected.reshape(-1)).reshape(expected.shape)
    if tolerance.threshold is not None:
        flipped = (expected > tolerance.threshold) != (actual > tolerance.threshold)
        ties = limits[flipped] if tolerance.tie is None else tolerance.tie
        yield _flips(f"threshold {tolerance.threshold:g}", np.abs(expected[flipped] - tolerance.threshold), ties)
    for rule, k in (("argmax", int(tolerance.argmax)), (f"top {tolerance.topk}", tolerance.topk)):
        if k:
            _check_choice(name, rule, k, expected.shape, tolerance.axis)
            rows = [np.moveaxis(x, tolerance.axis, -1) for x in (expected, actual, limits)]
            margins, rounding = _lost_by(rows[0], rows[1], rows[2], k)
            yield _flips(rule, margins, rounding if tolerance.tie is None else tolerance.tie)


def _check_choice(name: str, rule: str, k: int, shape: tuple[int, ...], axis: int) -> None:
    if not -len(shape) <= axis < len(shape):
        raise CaseError(f"the tolerance of '{name}' has axis {axis}, but its shape is {list(shape)}; correct 'axis'")
    if shape[axis] <= k:
        raise CaseError(
            f"the tolerance of '{name}' asks for {rule} along axis {axis} of shape {list(shape)}, "
            "which leaves nothing to decide; correct 'axis', or use 'threshold'"
        )


def _lost_by(expected: Array, actual: Array, limits: Array, k: int) -> tuple[Array, Array]:
    """For rows with another top k: the reference's lead of the best one dropped over the worst one taken instead."""
    expected, actual = (np.where(np.isnan(x), -np.inf, x) for x in (expected, actual))
    chosen = np.zeros(expected.shape, bool)
    # A tie in the backend is no agreement, so it goes against the reference's choice.
    np.put_along_axis(chosen, np.lexsort((expected, -actual))[..., :k], True, -1)
    dropped = np.where(chosen, -np.inf, expected).argmax(-1, keepdims=True)
    taken = np.where(chosen, expected, np.inf).argmin(-1, keepdims=True)
    margins = np.take_along_axis(expected, dropped, -1) - np.take_along_axis(expected, taken, -1)
    rounding = np.take_along_axis(limits, dropped, -1) + np.take_along_axis(limits, taken, -1)
    return margins[margins > 0], np.nan_to_num(rounding[margins > 0], posinf=0)


def _flips(rule: str, margins: Array, ties: Array | float) -> Use:
    ratios = np.where(margins == 0, 0, margins / ties)
    if not (wrong := ratios > 1).any():
        return Use(float(ratios.max(initial=0)))
    problem = f"{rule} differs in {wrong.sum()} place(s) where the reference is sure, by up to {margins.max():.3g}"
    return Use(float(ratios.max()), problem)
