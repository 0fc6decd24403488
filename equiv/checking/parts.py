"""A part of an application on one backend: each of its graphs on each sample that is replayed, as one item."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from equiv.backends.entry import Entry
from equiv.checking.checker import Checker
from equiv.checking.evidence import Evidence
from equiv.compare.verdict import gravest
from equiv.records.errors import StageError
from equiv.records.findings import WARNING_CODES, Finding
from equiv.records.results import TensorResult
from equiv.runner.application import ApplicationRunner, Graph
from equiv.runner.application.deriving import schedule_name
from equiv.runner.application.runner import ANY_DECISIONS, ANY_LOSS
from equiv.runner.sizes import size_of

UNDER_THE_RESULT = "the result's budget"
ABOUT_LIMITS = ("loose_tolerance", "coarse_limit")


@dataclass(frozen=True)
class Replayed:
    """One graph on one sample."""

    graph: Graph
    sample: int
    checker: Checker
    entry: Entry
    evidence: Evidence

    @property
    def fails(self) -> bool:
        return bool(gravest(self.evidence.findings, self.entry.accepted_in(self.graph.runner.case)))

    @property
    def is_within_floors(self) -> bool:
        """No stated tolerance and no accepted weakness will do."""
        evidence = self.evidence
        return not gravest(evidence.findings, ()) and not any(tensor.is_stated for tensor in evidence.item.tensors)


@dataclass
class Replayer:
    runner: ApplicationRunner
    like: Checker
    """Each graph gets such a checker."""
    _checkers: dict[int, Checker] = field(default_factory=dict)
    _done: dict[tuple[str, str], Replayed | None] = field(default_factory=dict)

    def first_samples(self, backend: str, part: str) -> Iterator[Replayed]:
        """Those that have goldens."""
        for graph in self.runner.graphs(part):
            yield from filter(None, (self._replay(backend, graph, sample) for sample in graph.form.calls))

    def on_sample(self, backend: str, part: str, sample: int) -> Iterator[Replayed]:
        return filter(None, (self._replay(backend, graph, sample) for graph in self.runner.graphs(part)))

    def size(self, backend: str, parts: Iterable[str]) -> int | None:
        """Of their files, each counted once."""
        pairs = [(graph, self.runner.entry(graph, backend)) for part in parts for graph in self.runner.graphs(part)]
        sizes = {graph.runner.convert(entry).artifact: size_of(graph.runner, entry) for graph, entry in pairs}
        return sum(filter(None, sizes.values())) or None

    def release(self, parts: Iterable[str]) -> None:
        """Each graph's runtime holds a model."""
        for part in parts:
            for graph in self.runner.graphs(part):
                graph.runner.retire_runtime()

    def merged(self, replays: Sequence[Replayed]) -> tuple[Replayed, Evidence]:
        """The one that fails or comes nearest to it, and its evidence with the warnings of all."""
        worst = max(replays, key=lambda replay: (replay.fails, _used(replay.evidence.item.tensors)))
        findings = list(worst.evidence.findings)
        findings += [found for other in replays for found in other.evidence.findings if found.code in WARNING_CODES]
        evidence = replace(worst.evidence, findings=findings)
        updates = dict.fromkeys(replay.evidence.item.golden_update for replay in replays)
        evidence.describe(schedule=worst.graph.form.part, golden_update="; ".join(filter(None, updates)))
        evidence.describe(step_seconds=_step_seconds(replays))
        if worst.fails:
            evidence.remark(self._place_of(worst))
            is_unconverted = isinstance(evidence.error, StageError) and evidence.error.stage == "convert"
            if is_unconverted and worst.entry.target.precision != "float32":
                part = worst.graph.form.part
                evidence.remark(f"To leave only this part in float32: `parts: {{{part}: {{precision: float32}}}}`.")
            return worst, evidence
        tensors = [tensor for replay in replays for tensor in replay.evidence.item.tensors]
        worst_of_each = {tensor.name: tensor for tensor in sorted(tensors, key=lambda tensor: _used([tensor]))}
        evidence.describe(
            tensors=tuple(worst_of_each[name] for name in dict.fromkeys(tensor.name for tensor in tensors)),
            steps=sum(replay.evidence.item.steps for replay in replays),
        )
        if loss := _loss(evidence.item.tensors):
            evidence.remark(loss)
        return worst, evidence

    def _replay(self, backend: str, graph: Graph, sample: int) -> Replayed | None:
        name = schedule_name(graph.form, sample)
        if (backend, name) not in self._done:
            self._done[backend, name] = self._gather(backend, graph, sample)
        return self._done[backend, name]

    def _gather(self, backend: str, graph: Graph, sample: int) -> Replayed | None:
        checker = self._checkers.setdefault(id(graph), replace(self.like, runner=graph.runner))
        entry, run = self.runner.entry(graph, backend), None
        if sample not in graph.form.calls and (run := self.runner.reference_run(graph, sample)) is None:
            return None
        evidence = checker.gather(entry, schedule_name(graph.form, sample), run)
        free = [name for name, stated in entry.target.tolerance.items() if stated in (ANY_LOSS, ANY_DECISIONS)]
        if free:
            evidence.findings = [finding for finding in evidence.findings if not _is_about_limits(finding)]
            tensors = (_without_a_limit(tensor) if tensor.name in free else tensor for tensor in evidence.item.tensors)
            evidence.describe(tensors=tuple(tensors))
        return Replayed(graph, sample, checker, entry, evidence)

    def _place_of(self, replay: Replayed) -> str:
        form, forms = replay.graph.form, len(self.runner.graphs(replay.graph.form.part))
        calls = f"the calls of form {form.number} of {forms}" if forms > 1 else "the calls"
        return f"The steps are {calls} to '{form.part}' on {self.runner.survey().names[replay.sample]}."


def _step_seconds(replays: Iterable[Replayed]) -> float | None:
    """On the samples that have goldens, since all variants run those, and samples differ in length."""
    shared = (replay.evidence.item.step_seconds for replay in replays if replay.sample in replay.graph.form.calls)
    return statistics.median(times) if (times := list(filter(None, shared))) else None


def _used(tensors: Iterable[TensorResult]) -> tuple[float, float]:
    """Where nothing has a limit, the greatest loss is the nearest."""
    ranks = ((tensor.tolerance_used, -(float("inf") if tensor.snr is None else tensor.snr)) for tensor in tensors)
    return max(ranks, default=(0.0, 0.0))


def _is_about_limits(finding: Finding) -> bool:
    return finding.code in ABOUT_LIMITS


def _without_a_limit(tensor: TensorResult) -> TensorResult:
    if not tensor.passed:
        return replace(tensor, rule=UNDER_THE_RESULT, budgets=())
    return replace(tensor, rule=UNDER_THE_RESULT, budgets=(), tolerance_used=0.0, series=None, resolution=None)


def _loss(tensors: Sequence[TensorResult]) -> str:
    losses = [(t.role != "output", t.snr, t.name) for t in tensors if t.rule == UNDER_THE_RESULT and t.snr is not None]
    if not losses:
        return ""
    _, snr, name = min(losses)
    return f"It is quantised, and '{name}' has {snr:.1f} dB at its worst call. The item `result` judges that loss."
