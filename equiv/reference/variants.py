"""A model that is converted in place of the reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from equiv.case import Target
from equiv.reference.building import build, located
from equiv.reference.flat import Calling, FlatModule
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
        calling = Calling(tuple(example), constants, ())
    else:
        inputs = [key for key in own.calling.inputs if key in example]
        calling = replace(own.calling, inputs=inputs, state=(*own.calling.state, *target.state))
    with located(case, keys):
        return FlatModule(model, spec.method, calling, spec.reset)
