"""What became of each stated budget over a stream."""

import math
from array import array
from dataclasses import replace

import numpy as np

from equiv.records.results import Budget

LEAST_STEPS = 6
"""For a trend, which compares a stream's first third with its last."""
BEST_SNR = 300.0
"""Stands for a step without error, so that a median and a trend stay numbers."""


class Spending:
    def __init__(self) -> None:
        self._budgets: dict[str, Budget] = {}
        self._snrs = array("f")

    def add_measure(self, key: str, step: int, measured: float, used: float) -> None:
        """Keeps the step that used most."""
        if key not in self._budgets or used > self._budgets[key].used:
            self._budgets[key] = Budget(key, measured, used, step)
        if key == "snr":
            self._snrs.append(max(min(measured, BEST_SNR), -BEST_SNR))

    def add_decisions(self, key: str, step: int, flipped: int, made: int, used: float) -> None:
        before = self._budgets.get(key, Budget(key, 0, -math.inf, step, decisions=0))
        worst = replace(before, used=used, step=step) if used > before.used else before
        self._budgets[key] = replace(
            worst, measured=before.measured + flipped, decisions=(before.decisions or 0) + made
        )

    def budgets(self) -> tuple[Budget, ...]:
        return tuple(self._with_course(budget) if key == "snr" else budget for key, budget in self._budgets.items())

    def _with_course(self, budget: Budget) -> Budget:
        snrs, third = np.asarray(self._snrs), len(self._snrs) // 3
        trend = float(np.median(snrs[-third:]) - np.median(snrs[:third])) if len(snrs) >= LEAST_STEPS else None
        return replace(budget, median=float(np.median(snrs)), trend=trend)
