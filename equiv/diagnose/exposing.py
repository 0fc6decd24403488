"""A copy of a program that also returns its taps, for a backend to convert like any other."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from equiv.backends import Program
from equiv.diagnose.eager import watch
from equiv.diagnose.taps import ABSENT, Tap
from equiv.diagnose.tracing import Trace
from equiv.export.plan import port_between
from equiv.records.tensors import Port, Signature
from equiv.reference.flat import FlatModule


class Exposed(nn.Module):
    def __init__(self, module: FlatModule, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.module = module
        self.taps = taps
        self.training = False

    def reset_stream(self) -> None:
        self.module.reset_stream()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        trace = Trace(self.module, self.taps)
        results = trace.run(tensors)
        seen = {tap.name: tensor for tap, tensor in trace.tensors().items()}
        # A model may take another branch under an exporter.
        return (*results, *(seen[tap.name] if tap.name in seen else torch.tensor([ABSENT]) for tap in self.taps))


def ports_of(program: Program) -> dict[str, Port]:
    """By the tap's name, those that the export example shows."""
    module, inputs = cast(FlatModule, program.module), program.signature.inputs
    results = [port.name for port in program.signature.outputs]
    watches = []
    for example in program.examples:
        module.reset_stream()
        watches.append(watch(module, {port.name: example[port.name] for port in inputs}, results).tensors)
    module.reset_stream()
    first, last = watches[0], watches[-1]
    return {
        name: port_between(f"equiv_tap_{number}", values, last.get(name, values))
        for number, (name, values) in enumerate(first.items())
    }


def exposing(program: Program, taps: Sequence[Tap], ports: Sequence[Port]) -> Program:
    signature = Signature(program.signature.inputs, (*program.signature.outputs, *ports))
    module = Exposed(cast(FlatModule, program.module), taps)
    return Program(module, signature, program.examples, partial(_rebuild, program.rebuild, taps))


def _rebuild(rebuild: Callable[[], nn.Module], taps: Sequence[Tap]) -> Exposed:
    return Exposed(cast(FlatModule, rebuild()), taps)
