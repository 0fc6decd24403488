"""A model that is converted in place of the reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from equiv.case import Target
from equiv.reference.arrays import torch_values
from equiv.reference.building import build, located
from equiv.reference.calling import Calling
from equiv.reference.flat import FlatModule
from equiv.reference.runner import TorchReference


def variant_of(reference: TorchReference, name: str, target: Target, example: Mapping[str, Any]) -> FlatModule:
    """`example` is its arguments in order, as the adapter gives them."""
    case, own = reference.case, reference.module
    keys = ("backends", name, "model")
    spec = target.model or case.model
    own.reset_stream()
    model = build(case, spec, keys, own.model)
    if target.adapter:
        constants = {key: value for key, value in example.items() if not isinstance(value, np.ndarray)}
        calling = Calling(tuple(example), constants, (), members=case.members)
    else:
        inputs = [key for key in own.calling.inputs if key in example]
        state = (*own.calling.state, *target.state)
        calling = replace(own.calling, inputs=inputs, state=state, order=tuple(own.binding.parameters))
    with located(case, keys):
        module = FlatModule(model, spec.method, calling, spec.reset)
        module.settle(lambda: torch_values(example))
    module.arrange(example)
    return module
