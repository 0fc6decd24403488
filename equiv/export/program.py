"""The module that a backend converts: the reference's, or a variant."""

from functools import partial
from pathlib import Path
from typing import Any

from equiv.backends import Program
from equiv.backends.named import NamedBackend
from equiv.case import Case
from equiv.export.plan import ExportPlan
from equiv.jobs.context import WorkerContext
from equiv.pairing.adapter import FeedAdapter, tensors_of
from equiv.records.tensors import Arrays
from equiv.reference.building import seed_everything
from equiv.reference.flat import FlatModule
from equiv.reference.variants import variant_of
from equiv.workers import begin


def program_for(context: WorkerContext, entry: NamedBackend, plan: ExportPlan) -> Program:
    def under_graph_names(example: dict[str, Any]) -> Arrays:
        return {plan.names.graph_input(name): values for name, values in tensors_of(example).items()}

    module = module_for(context, entry, plan.examples[0])
    module.reset_stream()
    seed_everything(context.case.seed)
    rebuild = partial(_rebuild, context.case, entry, plan.examples[0])
    return Program(module, plan.names.signature, tuple(map(under_graph_names, plan.examples)), rebuild)


def module_for(context: WorkerContext, entry: NamedBackend, example: dict[str, Any]) -> FlatModule:
    if not entry.target.has_own_code:
        return context.reference.module
    if context.variant is None:
        reference = context.reference
        begin("convert", f"building the model for {entry.name}")
        FeedAdapter(context.case, entry)  # Importing its file may patch the model, as it did when that was planned.
        context.variant = variant_of(reference, entry.name, entry.target, example)
    return context.variant


def _rebuild(case: Case, entry: NamedBackend, example: dict[str, Any]) -> FlatModule:
    return module_for(WorkerContext(case, Path()), entry, example)
