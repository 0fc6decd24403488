"""Running the module that a backend converts, in PyTorch, in place of what it is converted to."""

from collections.abc import Iterable, Iterator
from typing import cast

from equiv.backends.entry import Entry
from equiv.backends.pairing.session import FeedAdapter, PairedRunner
from equiv.case.stream.loop import run, starting_from
from equiv.case.stream.recording import RecordedSchedule
from equiv.records.tensors import Arrays
from equiv.reference.arrays import to_numpy
from equiv.reference.building import seed_everything
from equiv.reference.flat import FlatModule
from equiv.reference.reference import call
from equiv.runner.export.plan import ExportPlan
from equiv.runner.export.program import program_for
from equiv.runner.jobs import WorkerContext
from equiv.sessions import Declared, Session


class EagerSession(Session):
    def __init__(self, context: WorkerContext, entry: Entry, plan: ExportPlan) -> None:
        self.module = cast(FlatModule, program_for(context, entry, plan).module)
        self._seed = context.case.seed
        self._names = plan.names
        self.adapter = FeedAdapter(context.case, entry)
        self.inputs = {port.name: Declared() for port in plan.names.signature.inputs}
        self.outputs = [port.name for port in plan.names.signature.outputs]
        self.last_feed: Arrays = {}

    def reset(self) -> None:
        seed_everything(self._seed)
        self.module.reset_stream()

    def run(self, feed: Arrays) -> Arrays:
        self.last_feed = feed
        if graph := self.module.graph:  # The plan has the file's own inputs, with the case's constants among them.
            results = graph.forward(*(feed[name] for name in graph.inputs))
            return {name: to_numpy(results[name]) for name in self.outputs}
        return dict(zip(self.outputs, call(self.module, feed.values()), strict=True))

    def results(self, stream: RecordedSchedule, feeds: Iterable[Arrays]) -> Iterator[Arrays]:
        """What the case gets back at each step. The feeds are already cut to the backend's context."""
        paired = PairedRunner(self, self._names, self.adapter, stream.recording.state)
        return (results for _, results in run(paired, starting_from(self.adapter.own_state(stream), feeds)))
