"""Budgets for lossy models, which judge a tensor as a whole: by its likeness, or by the decisions made from it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from equiv.compare.limits import Floor
from equiv.compare.measure import blocks
from equiv.compare.order import check_axis
from equiv.compare.pair import Pair, signal_of
from equiv.compare.rules import Rule, Use
from equiv.compare.trackers import WideFloorTracker
from equiv.records.errors import CaseError
from equiv.records.tensors import Array, Precision
from equiv.records.tolerance import Tolerance

NEAR_TIE = 0.25
"""A decision made by more than this share of the tensor's range is no tie, however wide the floor."""


class Flips(NamedTuple):
    """The decisions of one kind that the backend made differently."""

    kind: str
    margins: Array
    """By how much the reference made each."""
    limits: Array
    """Those of the elements that each depends on."""


class BudgetRule(Rule):
    def __init__(self, name: str, tolerance: Tolerance, precision: Precision) -> None:
        self._name = name
        self._tolerance = tolerance
        self._precision = precision
        self._floor_is_tie = tolerance.decides and tolerance.tie is None and not tolerance.has_limit
        self._wide_floors = WideFloorTracker(precision)
        self._widest_excused = 0.0
        self._lowest, self._highest = math.inf, -math.inf

    def check(self, pair: Pair) -> Use:
        uses = [Use(0.0)]
        if not pair.is_silence:
            uses += similarity(pair, self._tolerance)
        if self._tolerance.decides:
            uses += self._decisions(pair)
        return max(uses)._replace(resolution=min(use.resolution for use in uses))

    def unjudged(self) -> str:
        if not (self._floor_is_tie and self._widest_excused):
            return ""
        scale = max(self._highest - self._lowest, abs(self._tolerance.threshold or 0))
        if not self._wide_floors.is_fatal and self._widest_excused <= NEAR_TIE * scale:
            return ""
        return (
            f"a decision differs that the reference made by {self._widest_excused:.3g}, and the {self._precision} "
            "noise floor is too wide to tell that from a tie. State `tie`, the margin within which one may differ."
        )

    def warnings(self, name: str) -> list[str]:
        threshold = self._tolerance.threshold
        if threshold is None or self._lowest > self._highest or self._lowest <= threshold < self._highest:
            return []
        return [
            f"the reference never crosses the threshold {threshold:g} of '{name}': it stays between "
            f"{self._lowest:.3g} and {self._highest:.3g}, so a constant would pass. Try inputs that cross it."
        ]

    def _decisions(self, pair: Pair) -> Iterator[Use]:
        """Only the reference's own margin excuses another decision: the size of the backend's error never does."""
        tolerance = self._tolerance
        expected, actual = (np.atleast_1d(x).astype(np.float64) for x in (pair.expected, pair.actual))
        limits = pair.limit.of(expected.reshape(-1)).reshape(expected.shape)
        self._watch(pair, expected)
        if tolerance.threshold is not None:
            margins = np.abs(expected - tolerance.threshold)
            flipped = (expected > tolerance.threshold) != (actual > tolerance.threshold)
            use = self._excuse(Flips(f"threshold {tolerance.threshold:g}", margins[flipped], limits[flipped]))
            sure = margins > (limits if tolerance.tie is None else tolerance.tie)
            gains = margins[sure] / np.abs(expected[sure])
            yield use._replace(resolution=float(np.fmin.reduce(gains, initial=math.inf)))
        for kind, k in (("argmax", int(tolerance.argmax)), (f"top {tolerance.topk}", tolerance.topk)):
            if k:
                _check_choice(self._name, kind, k, expected.shape, tolerance.axis)
                rows = [np.moveaxis(x, tolerance.axis, -1) for x in (expected, actual, limits)]
                yield self._excuse(Flips(kind, *_lost_by(rows[0], rows[1], rows[2], k)))

    def _watch(self, pair: Pair, expected: Array) -> None:
        """Track the reference's range, and whether its floor is any use."""
        counts = np.isfinite(expected) & (expected > pair.mask_level)
        if pair.valid is not None:
            counts &= pair.valid
        self._lowest = float(expected.min(initial=self._lowest, where=counts))
        self._highest = float(expected.max(initial=self._highest, where=counts))
        if self._floor_is_tie and isinstance(pair.floor, Floor):
            self._wide_floors.add(pair.step, pair.expected, pair.floor, pair.valid)

    def _excuse(self, flips: Flips) -> Use:
        ties = flips.limits if self._tolerance.tie is None else self._tolerance.tie
        ratios = np.where(flips.margins == 0, 0, flips.margins / ties)
        wrong = ratios > 1
        self._widest_excused = float(flips.margins.max(initial=self._widest_excused, where=~wrong))
        if not wrong.any():
            return Use(float(ratios.max(initial=0)))
        where = f"in {wrong.sum()} place(s) where the reference is sure"
        return Use(float(ratios.max()), f"{flips.kind} differs {where}, by up to {flips.margins.max():.3g}")


def similarity(pair: Pair, tolerance: Tolerance) -> Iterator[Use]:
    """The uses of `snr` and `cosine`, where they are stated."""
    if tolerance.snr is not None:
        allowed = 10 ** (-tolerance.snr / 20)
        problem = f"SNR {pair.powers.snr:.1f} dB, {tolerance.snr:g} dB required"
        yield Use(pair.powers.relative_error / allowed, problem, allowed if pair.powers.signal else math.inf)
    if tolerance.cosine is not None:
        cosine = _cosine(pair)
        ratio = max(1 - cosine, 0) / (1 - tolerance.cosine)
        yield Use(ratio, f"cosine similarity {cosine:.6f}, {tolerance.cosine:g} required")


def _cosine(pair: Pair) -> float:
    sums = np.zeros(3)
    for _, wanted, got in blocks(pair.expected, pair.actual):
        x, y = signal_of(wanted, got, pair.mask_level)
        sums += x @ x, y @ y, x @ y
    signal, power, product = sums.tolist()
    if not (signal and power):
        return float(signal == power)
    return float(product / math.sqrt(signal) / math.sqrt(power))


def _check_choice(name: str, rule: str, k: int, shape: tuple[int, ...], axis: int) -> None:
    check_axis(name, shape, axis)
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
