"""The jobs of a conversion: describing the model for the cache, and converting it."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from equiv.backends.named import NamedBackend
from equiv.cache.digests import repr_digest
from equiv.cache.readings import Reading
from equiv.cache.watching import ReadWatcher
from equiv.export.notes import summarise
from equiv.export.plan import ExportPlan, plan_export
from equiv.jobs.context import WorkerContext
from equiv.records.errors import CaseError, StageError
from equiv.stream.recording import RecordedSchedule
from equiv.usercode import describe, first_line, users_line
from equiv.workers import begin


@dataclass(frozen=True)
class PlannedModel:
    plan: ExportPlan
    weight_bytes: int
    digest: str | None = None
    """Of all that can be known of the model without converting it."""
    doubt: str = ""
    """Why there is no digest, if one was wanted."""


@dataclass(frozen=True)
class Conversion:
    artifact: str
    """Relative to the folder that it was written to."""
    notes: Sequence[str]
    seconds: float
    readings: Sequence[Reading] = ()
    doubt: str = ""
    """Why the readings may be incomplete."""


def plan_model(
    context: WorkerContext, entry: NamedBackend, streams: Sequence[RecordedSchedule], for_cache: bool
) -> PlannedModel:
    plan = plan_export(context, entry, streams)
    weights = context.variant or context.reference.module
    planned = PlannedModel(plan, sum(tensor.nbytes for tensor in weights.parameters()))
    if not for_cache:
        return planned
    try:
        return replace(planned, digest=_model_digest(context, entry, plan))
    except Exception as error:
        return replace(planned, doubt=f"the model cannot be described ({first_line(error)})")


def _model_digest(context: WorkerContext, entry: NamedBackend, plan: ExportPlan) -> str:
    from equiv.export.program import program_for
    from equiv.reference.provenance import attributes_digest, operators_digest

    case, program = context.case, program_for(context, entry, plan)
    attributes = attributes_digest(program.module)
    if program.write_onnx:  # The attributes cover the file, which leaves only the examples.
        contents = (values.tobytes() for example in program.examples for values in example.values())
        operators = hashlib.sha256(b"".join(contents)).hexdigest()
    else:
        operators = operators_digest(program.module, map(program.tensors, range(len(program.examples))))
    built_from = [model.model_dump() for model in (case.model, entry.target.model) if model]
    return repr_digest([attributes, operators, built_from, case.seed, case.constants, program.signature])


def convert(
    context: WorkerContext, entry: NamedBackend, plan: ExportPlan, directory: Path, watched: bool
) -> Conversion:
    """The first job of its worker, so that all which the model reads on being imported and built is seen too."""
    from equiv.export.program import program_for

    watcher = ReadWatcher(context.scratch) if watched else None
    program = program_for(context, entry, plan)
    begin("convert", f"converting for {entry.name}")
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
    readings, doubt = (watcher.readings(), watcher.doubt) if watcher else ([], "")
    return Conversion(artifact.relative_to(directory).as_posix(), summarise(caught), seconds, readings, doubt)
