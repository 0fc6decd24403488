"""The jobs of a conversion: describing the model for the cache, and converting it."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from equiv.backends.entry import Entry
from equiv.case.stream.recording import RecordedSchedule
from equiv.records.errors import CaseError, StageError
from equiv.runner.case_workers import start_of_every_scratch
from equiv.runner.export.notes import summarise
from equiv.runner.export.plan import ExportPlan, plan_export
from equiv.runner.jobs import Place, WorkerContext, job
from equiv.workers import announce, blaming
from equiv.workers.cache.readings import Reading
from equiv.workers.cache.watching import ReadWatcher
from equiv.workers.usercode import describe, first_line, users_line


@dataclass(frozen=True)
class PlannedModel:
    plan: ExportPlan
    weight_bytes: int
    digests: Mapping[str, str] | None = None
    """Of all that can be known of the model without converting it."""
    why_uncached: str = ""
    """Why there are no digests, if they were wanted."""


@dataclass(frozen=True)
class Conversion:
    artifact: str
    """Relative to the folder that it was written to."""
    notes: Sequence[str]
    seconds: float
    readings: Sequence[Reading] = ()
    why_uncached: str = ""
    """Why the readings may be incomplete."""
    cache_miss: str = ""
    """Why the cache did not have it."""


@job(Place.MODEL, "convert", "choosing export examples")
def plan_model(
    context: WorkerContext, entry: Entry, streams: Sequence[RecordedSchedule], for_cache: bool
) -> PlannedModel:
    from equiv.runner.export.describing import model_digests
    from equiv.runner.export.program import program_for

    with blaming("load" if entry.target.artifact else "convert"):
        plan = plan_export(context, entry, streams)
    weights = context.variant or context.reference.module
    planned = PlannedModel(plan, sum(tensor.nbytes for tensor in weights.parameters()))
    if not for_cache:
        return planned
    try:
        digests, context.is_spent = model_digests(partial(program_for, context, entry, plan))
    except (RuntimeError, AssertionError) as error:  # As PyTorch refuses an operator or a tensor that we watch.
        return replace(planned, why_uncached=f"the model cannot be described ({first_line(error)})")
    return replace(planned, digests=digests)


@job(Place.CONVERTER, "convert", "preparing the conversion")
def convert(context: WorkerContext, entry: Entry, plan: ExportPlan, directory: Path, watched: bool) -> Conversion:
    """The first job of its worker, so that all which the model reads on being imported and built is seen too."""
    from equiv.runner.export.program import program_for

    watcher = ReadWatcher(start_of_every_scratch(context.scratch), context.case.root) if watched else None
    program = program_for(context, entry, plan)
    announce(f"converting for {entry.name}")
    if program.write_onnx and not entry.create().converts_onnx:
        problem = f"{entry.kind} cannot convert an ONNX file; give it an 'artifact', or a PyTorch 'model'"
        raise context.case.mistake(("backends", entry.name), problem)
    directory.mkdir()
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            artifact = entry.create().convert(program, directory)
        except CaseError:
            raise
        except Exception as error:
            notes = (f"converter: {note}" for note in summarise(caught))
            failure = StageError("convert", "\n".join([describe(error), *notes]))
            failure.raised_at = users_line(error)
            raise failure from None
    seconds = time.perf_counter() - started
    readings, why_uncached = (watcher.readings(), watcher.why_uncached) if watcher else ([], "")
    return Conversion(artifact.relative_to(directory).as_posix(), summarise(caught), seconds, readings, why_uncached)
