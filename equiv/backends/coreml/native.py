"""Apple's runtime, through coremltools' `predict`."""

import warnings

import coremltools as ct
import numpy as np

from equiv.backends.coreml.package import Package
from equiv.records.errors import EquivError
from equiv.records.tensors import Array, Arrays


class Native:
    def __init__(self, package: Package, compute_units: str) -> None:
        # A model that does not compile only warns, and one that is too new for this system says nothing at all.
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.model = ct.models.MLModel(str(package.path), compute_units=ct.ComputeUnit[compute_units.upper()])
        if self.model.__proxy__ is None:
            reason = " ".join(str(warning.message) for warning in caught or ()) or (
                f"Either its specification version, {package.spec.specificationVersion}, is too new for this system "
                "(lower 'deployment_target'), or this build of coremltools lacks its native library."
            )
            raise EquivError(f"Core ML cannot load {package.path}. {reason}")
        self.state = self.model.make_state() if package.state else None

    def predict(self, inputs: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        feed = {name: private_copy(value) for name, value in inputs.items()}
        if self.state is None:
            return self.model.predict(feed), {}
        for name, value in state.items():
            self.state.write_state(name, private_copy(value))
        outputs = self.model.predict(feed, self.state)
        return outputs, {name: self.state.read_state(name) for name in state}


def private_copy(value: Array) -> Array:
    """The runtime works on the array's own memory, which must be writable and have no negative strides."""
    return np.array(value, order="C")
