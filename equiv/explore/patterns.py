"""Kinds of signal. A few numbers stand for a tensor of any size, and a longer signal starts like a shorter one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from equiv.explore.domains import Domain, Family
from equiv.records.tensors import Array

HALF_LEVELS = 1e-4, 1e3
"""float16 cannot hold noise that is much quieter or louder."""


@dataclass(frozen=True)
class Pattern:
    kind: str = "declared"
    level: float = 1
    """Its size, as a multiple of an ordinary value."""
    seed: int = 0
    at: int = 0
    """The item at which something happens, for kinds such as an impulse."""
    start: int = 0
    """The item at which the stream begins."""


@dataclass(frozen=True)
class _Canvas:
    domain: Domain
    pattern: Pattern
    shape: tuple[int, ...]

    def generator(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.pattern.seed, purpose])

    def normal(self) -> Array:
        return self.generator(0).standard_normal(self.shape)

    def integers(self, low: float, high: float) -> Array:
        return self.generator(1).integers(int(low), int(high), self.shape, endpoint=True)

    def noise(self) -> Array:
        domain = self.domain
        if domain.family != "real":
            return (
                self.integers(domain.low, domain.high) if domain.family == "whole" else self.either(self.normal() > 0)
            )
        return self.generator(0).uniform(domain.low, domain.high, self.shape) if domain.is_bounded else self.normal()

    def either(self, is_high: Array | bool) -> Array:
        return np.where(is_high, self.domain.high, self.domain.low)

    def scaled(self, values: Array | float) -> Array:
        """At the pattern's level, and folded into a range that lies on one side of zero."""
        domain, away = self.domain, np.multiply(values, self.pattern.level * self.domain.unit)
        return np.asarray(domain.rest + (abs(away) if domain.low >= 0 else -abs(away) if domain.high <= 0 else away))

    def index(self, axis: int) -> Array:
        return np.indices(self.shape, sparse=True)[axis]

    def before(self) -> Array:
        return self.index(0) < self.pattern.at

    def row_turn(self, of: int) -> Array:
        """Counts round and round over the rows, so that a few rows have every turn between them."""
        rows = (*self.shape[:-1], 1) if len(self.shape) > 1 else self.shape
        return (np.arange(np.prod(rows)).reshape(rows) + self.pattern.seed) % of

    def row_length(self) -> Array:
        return self.generator(2).integers(self.shape[-1], size=(*self.shape[:-1], 1))

    def one_element(self) -> Array:
        chosen = np.zeros(self.shape[1:], bool)
        chosen.flat[self.generator(2).integers(chosen.size)] = True
        return np.asarray(chosen & (self.index(0) == self.pattern.at))


@dataclass(frozen=True)
class Kind:
    words: str
    generate: Callable[[_Canvas], Array | float]
    levels: tuple[float, ...] = (1,)
    needs_shape: bool = True


_NOISE = Kind("noise", _Canvas.noise)
_LEAST = Kind("its least value", lambda c: c.either(False), needs_shape=False)
_GREATEST = Kind("its greatest value", lambda c: c.either(True), needs_shape=False)
_ENDS = Kind("the two ends of its range", lambda c: c.either(c.normal() > 0))

KINDS: dict[Family, dict[str, Kind]] = {
    "real": {
        "silence": Kind("silence", lambda c: c.domain.rest, needs_shape=False),
        "constant": Kind("a constant", lambda c: c.scaled(1), (1, -1, 100, -100), needs_shape=False),
        "noise": _NOISE,
        "impulse": Kind("one impulse in silence", lambda c: c.scaled(c.one_element()), (1, 1000)),
        "integers": Kind("small integers", lambda c: np.round(c.domain.rest) + c.integers(-3, 3)),
        "halves": Kind("multiples of a half", lambda c: np.round(c.domain.rest) + c.integers(-8, 8) / 2),
        "loud": Kind("loud noise", lambda c: c.scaled(c.normal()), (10, 100, 1e3, 1e4), needs_shape=False),
        "tiny": Kind("faint noise", lambda c: c.scaled(c.normal()), (1e-2, 1e-4, 1e-8), needs_shape=False),
        "negative": Kind("noise on one side of zero", lambda c: c.scaled(-abs(c.normal()))),
        "least": _LEAST,
        "greatest": _GREATEST,
        "ends": _ENDS,
        "gaps": Kind("noise with silent rows", lambda c: np.where(c.row_turn(2), c.noise(), c.domain.rest)),
        "stop": Kind("noise, then silence", lambda c: np.where(c.before(), c.noise(), c.domain.rest)),
        "jump": Kind(
            "a jump from quiet to loud", lambda c: c.scaled(c.normal() * np.where(c.before(), 1e-4, 1)), (100,)
        ),
    },
    "whole": {
        "least": _LEAST,
        "greatest": _GREATEST,
        "silence": Kind("the value nearest to zero", lambda c: c.domain.rest, needs_shape=False),
        "constant": Kind("one value", lambda c: c.noise().flat[0], needs_shape=False),
        "noise": _NOISE,
        "ends": _ENDS,
        "repeats": Kind("a few values, repeated", lambda c: np.where(c.normal() > 0, c.noise().flat[0], c.domain.rest)),
    },
    "mask": {
        "greatest": _GREATEST,
        "least": _LEAST,
        "noise": _NOISE,
        "rows": Kind(
            "a mask with empty and full rows",
            lambda c: np.where(c.row_turn(3) == 2, c.noise(), c.either(c.row_turn(3) == 1)),
        ),
        "padding": Kind("a mask whose rows end early", lambda c: c.either(c.index(-1) <= c.row_length())),
        "single": Kind("a mask with one element to a row", lambda c: c.either(c.index(-1) == c.row_length())),
        "stop": Kind("a full mask, then an empty one", lambda c: c.either(c.before())),
    },
}


def patterns_for(domain: Domain, half: bool = False) -> list[Pattern]:
    """Every kind at every level that suits the input, the plainest first."""
    least, greatest = HALF_LEVELS if half or domain.dtype == "float16" else (0, np.inf)
    if domain.family == "real" and domain.unit:
        greatest = min(greatest, max(100, (domain.high - domain.low) / domain.unit))  # Louder is only clipped.
    patterns = [Pattern()]
    for name, kind in KINDS[domain.family].items():
        lacks_ends = kind in (_LEAST, _GREATEST, _ENDS) and domain.family == "real" and not domain.is_bounded
        if not lacks_ends and not (kind.needs_shape and domain.item is None):
            patterns += [Pattern(name, level) for level in kind.levels if least <= abs(level) <= greatest]
    return patterns


def generate(domain: Domain, pattern: Pattern, count: int) -> Array:
    """So many items of the signal, along the first axis."""
    stop = pattern.start + count
    if pattern.kind == "declared" and domain.recorded is not None:
        return np.asarray(domain.recorded[np.arange(pattern.start, stop) % len(domain.recorded)])
    canvas = _Canvas(domain, pattern, (stop, *(domain.item or ())))
    values = KINDS[domain.family].get(pattern.kind, _NOISE).generate(canvas)
    if domain.family == "real":
        values = np.clip(values, domain.low, domain.high)
    return np.broadcast_to(values, canvas.shape)[pattern.start :].astype(domain.dtype)


def describe(domain: Domain, pattern: Pattern) -> str:
    if pattern.kind == "declared":
        return "as the case gives it" if domain.recorded is None else "a part of its stored values"
    size = "" if pattern.level == 1 else f" (size {abs(pattern.level) * domain.unit:g})"
    return KINDS[domain.family][pattern.kind].words + size
