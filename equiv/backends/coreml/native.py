"""Apple's runtime, through coremltools' `predict`."""

import warnings
from typing import Any

import coremltools as ct
import numpy as np

from equiv.backends.coreml.features import Feature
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
        self.images = {name: feature for name, feature in package.inputs.items() if feature.colours}
        self.state = self.model.make_state() if package.state else None

    def predict(self, inputs: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        feed = {name: private_copy(value) for name, value in inputs.items()}
        feed |= {name: picture(feature, inputs[name]) for name, feature in self.images.items()}
        if self.state is None:
            return self.model.predict(feed), {}
        for name, value in state.items():
            self.state.write_state(name, private_copy(value))
        outputs = self.model.predict(feed, self.state)
        return outputs, {name: self.state.read_state(name) for name in state}


def picture(feature: Feature, value: Array) -> Any:
    """The image that `predict` wants. It is RGB also for a BGR model, as the runtime orders the channels."""
    from PIL import Image

    if not feature.has_byte_pixels:
        return Image.fromarray(private_copy(value[0, 0]))
    pixels = value[0].astype(np.uint8)
    if not np.array_equal(pixels, value[0]):
        raise EquivError(
            f"Apple's runtime takes '{feature.name}' as an image, whose pixels are whole numbers. "
            "Give this input a PNG or JPEG 'file', or 'dtype: uint8'."
        )
    channels = pixels[::-1] if feature.colours == "BGR" else pixels
    return Image.fromarray(private_copy(channels[0] if len(channels) == 1 else np.moveaxis(channels, 0, -1)))


def private_copy(value: Array) -> Array:
    """The runtime works on the array's own memory, which must be writable and have no negative strides."""
    return np.array(value, order="C")
