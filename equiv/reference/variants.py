"""A model that is converted in place of the reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from equiv.case import Target
from equiv.reference.arrays import torch_values
from equiv.reference.building import build, located
from equiv.reference.calling import Calling, fits
from equiv.reference.flat import FlatModule, step_of
from equiv.reference.parameters import Parameters
from equiv.reference.runner import TorchReference


def variant_of(reference: TorchReference, name: str, target: Target, example: Mapping[str, Any]) -> FlatModule:
    """`example` is its arguments in order, as the adapter gives them."""
    case, own = reference.case, reference.module
    keys = ("backends", name, "model")
    spec = target.model or case.model
    own.reset_stream()
    model = build(case, spec, keys, own.model)
    inputs = [key for key in own.calling.inputs if key in example]
    state = (*own.calling.state, *target.state)
    calling = replace(own.calling, inputs=inputs, state=state, order=tuple(own.binding.parameters))
    with located(case, keys):
        if target.adapter:
            constants = {key: value for key, value in example.items() if not isinstance(value, np.ndarray)}
            flat = Calling(tuple(example), constants, (), members=case.members)
            # An adapter that keeps the case's names may leave nested state as the reference takes it.
            keeps_names = example.keys() == {*inputs, *own.state, *target.state}
            step = Parameters.of(step_of(model, spec.method))
            calling = replace(calling, constants=constants) if keeps_names and not fits(step, flat) else flat
        module = FlatModule(model, spec.method, calling, spec.reset)
        module.settle(lambda: torch_values(example))
    module.arrange(example)
    return module
