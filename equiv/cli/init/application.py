"""The files of a first case for an application."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from equiv.case import Application, Tensor
from equiv.case.document import dump_inline
from equiv.case.fields import SEEN, TIME, Symbol
from equiv.cli.init import writing
from equiv.records.application import RESULT

_HEAD = '''"""How the model is run. Put your own loop and real samples here: they decide what is checked."""

import numpy as np
import torch

'''


@dataclass(frozen=True)
class Generating:
    """A model that has a `generate` of its own."""

    sample: str
    """An expression in `noise` and `length`."""

    def source(self) -> str:
        return f"""{_HEAD}
def run(model, sample):
    return model.generate(sample, max_new_tokens=12, do_sample=False)


def samples():
    noise = np.random.default_rng(0)
    for length in (5, 8, 3):
        yield {self.sample}
"""


@dataclass(frozen=True)
class Looping:
    """A step that takes None or an object as its cache, and returns that object."""

    inputs: Mapping[str, Tensor]
    chunk: int
    method: str
    parameter: str
    place: str
    """What follows the step's result to give the cache, such as `[1]`."""

    def source(self) -> str:
        step = "model" if self.method == "forward" else f"model.{self.method}"
        inputs = ", ".join(f"{name!r}: {_values(tensor, self.chunk)}" for name, tensor in self.inputs.items())
        return f"""{_HEAD}
def run(model, sample):
    cache, outputs = None, []
    for inputs in sample:
        result = {step}(**inputs, {self.parameter}=cache)
        cache = result{self.place}
        members = result if isinstance(result, tuple | list) else getattr(result, "__dict__", result).values()
        outputs += [member for member in members if torch.is_tensor(member)]
    return outputs


def samples():
    noise = np.random.default_rng(0)
    for steps in (5, 8, 3):
        yield [{{{inputs}}} for step in range(steps)]
"""


def _values(tensor: Tensor, chunk: int) -> str:
    """An expression in `noise` and `step`."""
    if tensor.shape is None:
        return repr(tensor.constant)
    sizes = {TIME: str(chunk), SEEN: f"{chunk} * (step + 1)"}
    shape = f"[{', '.join(sizes.get(str(size), str(size)) for size in tensor.shape)}]"
    if tensor.derived == "positions":
        values = f"np.broadcast_to(np.arange({chunk}) + {chunk} * step, {shape})"
    elif tensor.derived or tensor.sources == ["constant"]:
        filling = {"length": chunk, "offset": f"{chunk} * step", None: tensor.constant}[tensor.derived]
        values = f"np.full({shape}, {filling})"
    else:
        values = f"noise.uniform(*{tensor.range}, {shape})" if tensor.range else f"noise.standard_normal({shape})"
    return f"torch.from_numpy({values}.astype({tensor.dtype!r}))"


def case_text(folder: Path, outline: Application, samples: Sequence[str], parts: Sequence[str]) -> str:
    """`samples` are as the user wrote them."""
    return "\n".join(_lines(folder, outline, samples, parts)) + "\n"


def _lines(folder: Path, outline: Application, samples: Sequence[str], parts: Sequence[str]) -> Iterator[str]:
    def code(symbol: object) -> str:
        assert isinstance(symbol, Symbol)
        source = writing.relative(symbol.source, folder) if isinstance(symbol.source, Path) else symbol.source
        return dump_inline(f"{source}:{symbol.name}")

    yield from writing.model_lines(outline.model, None, folder)
    yield f"run: {code(outline.run)}"
    if isinstance(outline.samples, Symbol):
        yield f"samples: {code(outline.samples)}"
    else:
        patterns = [writing.relative(Path(pattern).absolute(), folder) for pattern in samples]
        yield f"samples: {dump_inline(patterns if patterns[1:] else patterns[0])}"
    yield "\n# What is converted, as one run suggests. The rest stays in Python."
    yield f"parts: {dump_inline(_named(parts))}"
    yield "\n# Without one of these, only rounding may change a result."
    yield "# result: {edits: 0.02}  # The share of words that may differ"
    yield "# result: {cosine: 0.99, each: 0}  # For floats, such as a batch of embeddings"
    yield "\n# `torch` always runs. A backend that is not installed is skipped: see `equiv backends`."
    yield from ("backends:", "  onnxruntime:", "  # ncnn:", "  # coreml:")


def _named(paths: Sequence[str]) -> list[str] | dict[str, str]:
    names = [path.rpartition(".")[2] for path in paths]
    if names == list(paths) or len({*names, RESULT}) <= len(names) or any(name.isdecimal() for name in names):
        return list(paths)
    return dict(zip(names, paths, strict=True))
