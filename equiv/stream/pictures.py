"""A picture as the values of a tensor."""

from pathlib import Path

import numpy as np

from equiv.case.fields import MAX_ELEMENTS
from equiv.records.errors import EquivError
from equiv.records.tensors import Array

MODES = ("RGB", "RGBA", "L")


def read_picture(path: Path, shape: tuple[int, ...]) -> Array:
    """Its pixels from 0 to 255, upright, with the channels that this shape has and where. -1 is any size."""
    from PIL import Image, ImageOps

    with Image.open(path) as stored:
        if stored.width * stored.height > MAX_ELEMENTS:
            raise EquivError(f"{path.name} has more than the limit of {MAX_ELEMENTS:,} pixels; make it smaller")
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Converting would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    sizes = [size for size in shape if size != 1]
    for mode in MODES:
        pixels = np.atleast_3d(np.asarray(image.convert(mode)))
        for arranged in (np.moveaxis(pixels, -1, 0), pixels):
            own = [size for size in arranged.shape if size != 1]
            if len(own) == len(sizes) and all(size in (-1, actual) for size, actual in zip(sizes, own, strict=True)):
                return arranged
    raise EquivError(
        f"{path.name} is {image.height} high and {image.width} wide, but 'shape' is {list(shape)}; "
        f"resize the picture, or write [1, 3, {image.height}, {image.width}]"
    )
