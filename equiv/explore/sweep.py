"""Examples that are tried on every seed, so that no kind of signal and no limit is left to luck."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, zip_longest
from random import Random

from equiv.explore.patterns import Pattern
from equiv.explore.space import Example, Space

SHORT_STEPS = 3
TOUR_STEPS = 16
SEEDS = 2**16
TELLING = (("silence", 1), ("loud", 100), ("rows", 1), ("tiny", 1e-4), ("integers", 1), ("least", 1), ("greatest", 1))
"""These come first, for the sake of small budgets."""


def sweep(spaces: Sequence[Space], seed: int) -> Iterator[Example]:
    """Signals, limits and the other schedules take turns, so that any first few hold some of each."""
    main, *others = (_Sweep(space, Random(seed)) for space in spaces)
    signals = _in_turn(main.together(real=True), main.together(real=False))
    elsewhere = _in_turn(*(other.briefly() for other in others if _differs(other.space, main.space)))
    # Signals are the most numerous, so they get two turns.
    return chain(_in_turn(main.limits(), signals, signals, elsewhere), main.alone())


def _in_turn(*groups: Iterable[Example]) -> Iterator[Example]:
    return (example for turn in zip_longest(*groups) for example in turn if example)


def _differs(space: Space, main: Space) -> bool:
    def traits(of: Space) -> object:
        return of.base.model_dump(include={"left", "right", "edge", "tail", "sizes"}), of.chunks

    return traits(space) != traits(main) or bool(space.domains and (space.base.inputs or main.base.inputs))


def _telling_first(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Then one level of each kind, and then the other levels."""
    telling = [pattern for kind, level in TELLING if (pattern := Pattern(kind, level)) in patterns]
    rest = [pattern for pattern in patterns if pattern not in telling and pattern.kind != "declared"]
    strongest = {pattern.kind: pattern for pattern in rest}
    return list(dict.fromkeys([*telling, *strongest.values(), *rest]))


class _Sweep:
    def __init__(self, space: Space, random: Random) -> None:
        self.space = space
        self._random = random
        self._sizes = space.sizes_at(space.longest)
        self._usual = space.base.chunk or max(space.base.chunks or [1])

    def limits(self) -> Iterator[Example]:
        space, sizes, steps = self.space, self._sizes, self.space.longest
        least, greatest = sizes[0], sizes[-1]
        tour = self._random.sample(sizes, min(len(sizes), 4 * TOUR_STEPS))
        odd = next((size for size in tour if size % 2 and size > least), least)
        streams = [[size] * SHORT_STEPS for size in (least, greatest, odd)]
        streams += [[greatest, least, least, greatest], [least, greatest, greatest, least]]
        yield from (self._example(chunks) for chunks in dict.fromkeys(map(space.fit, streams)))
        if space.ends:
            chunks = space.fit([self._usual] * 2)
            for missing in dict.fromkeys([chunks[-1] - 1, chunks[-1] // 2, 0] if space.pads else [0]):
                yield replace(self._example(chunks), missing=missing)
        if steps > SHORT_STEPS + 1:
            yield self._example(islice(cycle(tour), steps))
            for kind in ("silence", "constant"):  # State that builds up does so fastest on these.
                yield self._example([self._usual] * steps, dict.fromkeys(self._inputs(real=True), Pattern(kind)))
        if len(sizes) > 2:
            stride = min(steps, TOUR_STEPS)
            yield from (self._example(tour[at : at + stride]) for at in range(0, len(tour), stride)[:4])

    def together(self, real: bool) -> Iterator[Example]:
        """The other inputs stay ordinary: silence would hide what a mask does, and an empty mask the signal."""
        names = self._inputs(real)
        for turn in zip_longest(*(_telling_first(self.space.patterns[name]) for name in names)):
            yield self._short({name: pattern for name, pattern in zip(names, turn, strict=True) if pattern})

    def alone(self) -> Iterator[Example]:
        """One input at a time, where several went together."""
        names = [name for real in (True, False) if len(self._inputs(real)) > 1 for name in self._inputs(real)]
        return _in_turn(*map(self._varying, names))

    def briefly(self) -> Iterator[Example]:
        return _in_turn(islice(self.limits(), 2), islice(self.together(True), 3), islice(self.together(False), 3))

    def _varying(self, name: str) -> Iterator[Example]:
        return (self._short({name: pattern}) for pattern in _telling_first(self.space.patterns[name]))

    def _inputs(self, real: bool) -> list[str]:
        return [name for name, domain in self.space.domains.items() if (domain.family == "real") == real]

    def _short(self, chosen: Mapping[str, Pattern]) -> Example:
        return self._example([self._usual] * SHORT_STEPS, chosen)

    def _example(self, wanted: Iterable[int], chosen: Mapping[str, Pattern] | None = None) -> Example:
        chunks, patterns = self.space.fit(wanted), []
        for name, domain in self.space.domains.items():
            ordinary = Pattern("declared" if domain.recorded is not None or domain.item is None else "noise")
            pattern = (chosen or {}).get(name, ordinary)
            items = len(chunks) if domain.time_axis is None else sum(chunks)
            start = self._random.randrange(len(domain.recorded)) if domain.recorded is not None else 0
            start = start if pattern.kind == "declared" else 0
            patterns.append(replace(pattern, seed=self._random.randrange(SEEDS), at=items // 2, start=start))
        return Example(self.space, chunks, tuple(patterns))
