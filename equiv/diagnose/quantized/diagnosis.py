"""Where a model in integers or in half precision loses its accuracy, and what was found to bring it back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from equiv.backends.contract import Backend
from equiv.backends.entry import Entry
from equiv.backends.quantizer import KEEP, OnnxQuantizer, covers
from equiv.case import Target
from equiv.case.stream.recording import RecordedSchedule
from equiv.compare import ComparisonResult
from equiv.compare.verdict import gravest
from equiv.diagnose.quantized import jobs
from equiv.diagnose.quantized.goal import HEALTHY_DB, RUINED_DB, Quality, with_goal
from equiv.diagnose.quantized.naming import MOST_NAMES, few_patterns
from equiv.diagnose.quantized.ranking import SECONDS, Layer, Question, Ranking
from equiv.diagnose.quantized.remedies import Aim, Changes, Remedies, Tolerances, Trial, spelt
from equiv.diagnose.run import DiagnosisRun
from equiv.diagnose.variations import in_float32
from equiv.records.errors import EquivError
from equiv.records.findings import Finding
from equiv.records.results import Cause, Diagnosis, LayerLoss
from equiv.runner import CaseRunner

GAIN_DB = 3.0
"""A change must gain this much to count: exact products, for the processor to be blamed, or a setting."""
MOST_LISTED = 5
MOST_IN_FLOAT = 0.9
"""A quantised model that keeps a greater share of its weights in float is hardly smaller than the float one."""


def diagnose_loss(
    runner: CaseRunner, entry: Entry, stream: RecordedSchedule, outcome: ComparisonResult, aim: Aim | None = None
) -> Diagnosis:
    """Of a quantised model. Without an `aim`, remedies have to meet the entry's tolerances."""
    return _IntegerLoss(DiagnosisRun(runner), entry, stream, outcome, aim).diagnose()


def is_lost_to_half(entry: Entry, findings: Sequence[Finding], known: Diagnosis | None) -> bool:
    """Whether half precision may be why the item fails. `known` is the diagnosis of its mismatch, if it has one."""
    if entry.target.precision not in ("float16", "bfloat16"):
        return False
    if known:  # A ready-made file cannot be tried in float32.
        return known.cause in ((None, "step", "drift") if entry.target.artifact else ("precision",))
    return any(finding.code in ("ruinous_loss", "unjudged", "overflow") for finding in gravest(findings, ()))


def diagnose_half(
    runner: CaseRunner,
    entry: Entry,
    stream: RecordedSchedule,
    outcome: ComparisonResult,
    known: Diagnosis | None = None,
    aim: Aim | None = None,
) -> Diagnosis:
    """Of a model in float16 or bfloat16. It adds to what is `known` of a mismatch."""
    run = DiagnosisRun(runner)
    run.add(known or Diagnosis())
    return _HalfLoss(run, entry, stream, outcome, aim).diagnose()


@dataclass
class _Loss(ABC):
    run: DiagnosisRun
    entry: Entry
    stream: RecordedSchedule
    outcome: ComparisonResult
    stated_aim: Aim | None

    def diagnose(self) -> Diagnosis:
        with self.run.attempt("The diagnosis stopped"):
            self.run.limit(self.run.runner.convert(self.entry).seconds + SECONDS)
            self._investigate()
        self._remedies.offer()
        return self.run.diagnosis

    @abstractmethod
    def _investigate(self) -> None: ...

    @cached_property
    def _backend(self) -> Backend[Any]:
        return self.entry.create()

    @cached_property
    def _question(self) -> Question:
        floats = [tensor for tensor in self.outcome.tensors if tensor.snr is not None]
        lossy = [tensor for tensor in floats if tensor.status != "pass"] or floats or list(self.outcome.tensors)
        watched = [tensor for tensor in lossy if tensor.role == "output"] or lossy
        series = min(watched, key=lambda tensor: tensor.snr or 0).series
        worst = series.errors.index(max(series.errors)) if series and series.errors else 0
        end = (worst + 1) * (series.stride if series else 1)
        return Question(self.stream, [tensor.name for tensor in watched], end, wants_remedy=not self.stated_aim)

    @cached_property
    def _tolerances(self) -> Tolerances:
        is_quantized = isinstance(self, _IntegerLoss)
        return Tolerances(self.run.runner, self.entry, self.stream, self._question.watched, is_quantized)

    @cached_property
    def _remedies(self) -> Remedies:
        return Remedies(self.run, self.stated_aim or self._tolerances)

    @property
    def _with_goal(self) -> Entry:
        return with_goal(self.run.runner.case, self.entry, self.stream.recording)

    @property
    def _in_pytorch(self) -> Entry:
        """What PyTorch runs in its place. For a ready-made file, that is the reference."""
        if self.entry.target.artifact:
            return Entry.reference_of(self.run.runner.case).changed(tolerance=self._with_goal.target.tolerance)
        return self._with_goal

    @property
    def _can_keep(self) -> bool:
        return KEEP in self._backend.Options.model_fields and not self.entry.target.artifact

    def _list_costs(self, ranking: Ranking, treated: str) -> None:
        listed = ", ".join(f"{layer} {quality}" for layer, quality in ranking.costs[:MOST_LISTED])
        steps = ranking.steps
        part = f", over steps {steps[0]} to {steps[-1]}" if len(steps) < self.stream.recording.steps else ""
        note = f"With one layer of {len(ranking.costs)} {treated} at a time{part}, the costliest leave: {listed}."
        if ranking.untried:
            note += f" Another {len(ranking.untried)} cost less even in groups, and were not tried alone."
        losses = tuple(LayerLoss(layer.name, left.snr, left.has_dead_part) for layer, left in ranking.costs)
        self.run.add(Diagnosis(notes=(note,), ranking=losses))

    def _keep_costly_layers(self, ranking: Ranking, settings: Changes) -> None:
        remedies, trial = self._remedies, None
        with self.run.attempt("No result with the costliest layers in float"):
            for layers in remedies.aim.guesses(ranking):
                if not (remedies.is_worth_trying(remedies.size_with(layers)) and self._still_saves(layers, ranking)):
                    break
                trial = self._attempt(self._keeping(layers, ranking, settings))
                if trial.passes:
                    break
                trial = replace(trial, change=f"{_listed(layers)} in float")
        if trial:
            remedies.add(trial)

    def _still_saves(self, layers: Sequence[Layer], ranking: Ranking) -> bool:
        return True

    def _keeping(self, layers: Sequence[Layer], ranking: Ranking, settings: Changes) -> Changes:
        """The changes to the entry with which these layers stay in float."""
        patterns = _patterns_for(layers, ranking)
        return {**settings, KEEP: [*getattr(self._backend.options, KEEP), *patterns]} if patterns else settings

    def _attempt(self, changes: Changes) -> Trial:
        self.run.check_clock()
        return self._remedies.aim.attempt(changes)


class _IntegerLoss(_Loss):
    @property
    def _quantizer(self) -> OnnxQuantizer:
        assert self._backend.quantizer
        return self._backend.quantizer

    @property
    def _is_ours(self) -> bool:
        """Whether the backend's own quantiser made it, so that other settings can be tried."""
        target = self.entry.target
        return self._backend.quantizer is not None and target.precision == "int8" and not target.artifact

    @property
    def _exact_products(self) -> Changes:
        return self._added({}, self._quantizer.exact_products)

    def _added(self, changes: Changes, settings: Mapping[str, Mapping[str, Any]]) -> Changes:
        """The changes, with more entries in options that are mappings."""
        stated = {**self.entry.target.options, **changes}
        return {**changes, **{key: {**(stated.get(key) or {}), **added} for key, added in settings.items()}}

    def _investigate(self) -> None:
        is_healthy = not self.stated_aim and self._as_it_is.meets_goal
        cause: Cause | None = "quantization"
        settings: Changes = {}
        with self.run.attempt("Cannot tell whether the processor saturates"):
            if self._backend.quantizer and (exact := self._without_saturation()):
                settings = self._added({}, {self._quantizer.option: self._quantizer.unsigned})
                self._remedies.add(exact)
                if self._is_ours:
                    self._try(settings)
                cause, is_healthy = ("saturation", True) if exact.passes else (cause, is_healthy)
        self.run.add(Diagnosis(cause))
        ranking = None
        with self.run.attempt("Cannot rank the layers"):
            ranking = self._rank()
            self._report(ranking)
        if is_healthy:
            return
        if self._is_ours:
            stated = self._added(settings, {self._quantizer.option: {}})
            if (per_channel := self._added(settings, {self._quantizer.option: self._quantizer.per_channel})) != stated:
                self._try(per_channel)
        if ranking and ranking.in_float.meets_goal:
            self._offer_float_layers(ranking, settings)
            if self._lacks_a_budget:
                self.run.note(f"With no budget stated, remedies aim at {HEALTHY_DB:g} dB. State one to aim at that.")

    @property
    def _lacks_a_budget(self) -> bool:
        return not self.stated_aim and bool(self._tolerances.lacking)

    def _without_saturation(self) -> Trial | None:
        """With exact products, if that is clearly better."""
        quality, exact = self._as_it_is, self._tolerances.quality(self._exact_products)
        if not exact.snr >= quality.snr + GAIN_DB:
            return None
        self.run.note(
            f"On x86 without VNNI, products of signed 8-bit weights saturate. That takes this model from {exact} to "
            f"{quality} here, and would not on ARM."
        )
        return self._remedies.aim.attempt(self._exact_products)

    def _rank(self) -> Ranking:
        runner, target, entry = self.run.runner, self.entry.target, self._with_goal
        if target.model and not self._is_ours:
            return runner.run(jobs.rank_variant, entry, runner.plan(self.entry).plan, self._question)
        converted = runner.convert(self.entry)
        if self._backend.quantizer:
            plain = Entry(self.entry.kind, Target.model_validate(self._quantizer.plain_export))
            unquantized = {"precision": "float32", self._quantizer.option: {}, KEEP: ()}
            source = plain if target.artifact else self.entry.changed(**unquantized)
            return runner.run(jobs.rank_file, entry, converted, (source, runner.plan(source).plan), self._question)
        if type(self._backend).stored_weights is Backend.stored_weights:
            raise EquivError(f"{self.entry.kind} cannot read the weights of its files")
        stand_in = self._in_pytorch
        return runner.run(jobs.rank_weights, entry, converted, (stand_in, runner.plan(stand_in).plan), self._question)

    def _report(self, ranking: Ranking) -> None:
        if not ranking.costs:
            raise EquivError("none of its quantised layers can be put back into float by itself")
        self._list_costs(ranking, "quantised" if self._backend.quantizer or self.entry.target.model else "as stored")
        if ranking.unmatched:
            self.run.note(f"{ranking.unmatched} weight(s) are not the reference's, so what they cost is not known.")
        if not ranking.in_float.meets_goal:
            self.run.note(
                f"With all of them in float it still misses {self._tolerances.words}, at {ranking.in_float}. "
                "So some of the loss lies elsewhere, and no layer is named; check the float model first."
            )
            if not ranking.unmatched:
                self.run.diagnosis = replace(self.run.diagnosis, cause=None)
        elif not (ranking.remedy or self._backend.quantizer or self.stated_aim or self._as_it_is.meets_goal):
            self.run.note("These weights alone lose less than the file does, so no layer is named.")
        else:
            self.run.add(Diagnosis(module=ranking.costs[0][0].name))

    @cached_property
    def _as_it_is(self) -> Quality:
        return self._tolerances.quality({})

    def _offer_float_layers(self, ranking: Ranking, settings: Changes) -> None:
        if len(ranking.remedy) == len(ranking.layers) and not self.stated_aim:
            self.run.note(f"It reaches {self._tolerances.words} only with every layer in float.")
        elif self._is_ours:
            self._keep_costly_layers(ranking, settings)
        elif ranking.remedy and not self.stated_aim:
            copy = "an edited copy of the file" if self._backend.quantizer and self.entry.target.artifact else "PyTorch"
            change = f"{_listed_in_full(ranking.remedy, ranking)} left in float, as run in {copy}"
            size = self._remedies.size_with(ranking.remedy) if self.entry.target.artifact else None
            self._remedies.add(Trial(change, True, str(ranking.remedied), size, is_pasted=False))

    def _keeping(self, layers: Sequence[Layer], ranking: Ranking, settings: Changes) -> Changes:
        if nodes := [node for layer in layers if not layer.is_module for node in layer.nodes]:
            option, exclusions = self._quantizer.option, self._quantizer.exclusions
            already = self._backend.options.model_dump()[option][exclusions] or []
            settings = self._added(settings, {option: {exclusions: [*already, *nodes]}})
        return super()._keeping(layers, ranking, settings)

    def _try(self, changes: Changes) -> None:
        with self.run.attempt(f"No result with {spelt(changes)}"):
            trial = self._attempt(changes)
            # A setting costs no size, so it is worth having wherever it gains and leaves enough for a budget.
            if not trial.passes and self._lacks_a_budget:
                least = max(RUINED_DB, self._as_it_is.snr + GAIN_DB)
                modest = replace(self._tolerances, least_db=least).attempt(changes)
                trial = modest if modest.passes else trial
            self._remedies.add(trial)

    def _still_saves(self, layers: Sequence[Layer], ranking: Ranking) -> bool:
        patterns = _patterns_for(layers, ranking)
        kept = [one for one in ranking.layers if one in layers or any(covers(p, one.name) for p in patterns)]
        added, most = (sum(layer.added_bytes for layer in some) for some in (kept, ranking.layers))
        if added > MOST_IN_FLOAT * most:
            aim = self._remedies.aim.words
            self.run.note(f"No way to reach {aim} was found, short of leaving nearly all of its weights in float.")
        return added <= MOST_IN_FLOAT * most

    def _attempt(self, changes: Changes) -> Trial:
        """A greater loss may have hidden a saturation, which then shows."""
        trial = super()._attempt(changes)
        unsigned = self._added(changes, {self._quantizer.option: self._quantizer.unsigned})
        if trial.passes or unsigned == self._added(changes, {self._quantizer.option: {}}):
            return trial
        return super()._attempt(unsigned) if super()._attempt({**changes, **self._exact_products}).passes else trial


class _HalfLoss(_Loss):
    def _investigate(self) -> None:
        ranking = None
        with self.run.attempt("Cannot rank the layers"):
            ranking = self._rank()
            self._report(ranking)
        if ranking and self._can_keep:
            self._keep_costly_layers(ranking, {})
        elif ranking and ranking.remedy:
            self.run.note(f"In PyTorch, {_listed(ranking.remedy)} in float32 would leave {ranking.remedied}.")
        self._offer_float32()

    def _rank(self) -> Ranking:
        runner, entry, kept = self.run.runner, self._in_pytorch, getattr(self._backend.options, KEEP, ())
        plan = runner.plan(entry).plan
        return runner.run(jobs.rank_halves, entry, plan, self.entry.target.precision, kept, self._question)

    def _report(self, ranking: Ranking) -> None:
        precision = self.entry.target.precision
        if not (ranking.costs and ranking.in_float.meets_goal):
            raise EquivError("in float32 and in PyTorch it is off as well")
        is_reproduced, known = bool(ranking.remedy or self.stated_aim), self.run.diagnosis
        if is_reproduced and not (known.confirmed or known.node):
            # What a mismatch's diagnosis could not tell is known now.
            found = Diagnosis("precision", ranking.costs[0][0].module, advice=known.advice)
            if line := ranking.statement:
                found = replace(found, source=line.source, code=line.code, operator=line.operator, confirmed=True)
            self.run.diagnosis = found
        self._list_costs(ranking, f"in {precision}")
        if not is_reproduced:
            self.run.note(f"Imitated in PyTorch, {precision} leaves {ranking.remedied}, so none of them is to blame.")

    def _offer_float32(self) -> None:
        """With its size, where it has one, in place of the bare advice that a mismatch gets."""
        for variation in in_float32(self.entry):
            others = tuple(advice for advice in self.run.diagnosis.advice if str(variation) not in advice)
            if self._remedies.aim.size is None and others != self.run.diagnosis.advice:
                continue
            self.run.diagnosis = replace(self.run.diagnosis, advice=others)
            with self.run.attempt(f"No result with {variation}"):
                self._remedies.add(self._attempt(variation.changes))


def _patterns_for(layers: Sequence[Layer], ranking: Ranking, most: int = MOST_NAMES) -> list[str]:
    chosen = [layer.pattern or layer.name for layer in layers if layer.is_module]
    return few_patterns(chosen, [layer.pattern or layer.name for layer in ranking.layers], most)


def _listed_in_full(layers: Sequence[Layer], ranking: Ranking) -> str:
    """For the user to act on, so the names take in no other layer and leave out none."""
    modules = [f"'{pattern}'" for pattern in _patterns_for(layers, ranking, len(layers))]
    return ", ".join([*modules, *(str(layer) for layer in layers if not layer.is_module)])


def _listed(layers: Sequence[Layer]) -> str:
    more = f" and {len(layers) - MOST_NAMES} more layers" if len(layers) > MOST_NAMES else ""
    return ", ".join(map(str, layers[:MOST_NAMES])) + more
