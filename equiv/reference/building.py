"""From a case's `model` to a module in eval mode."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from equiv.case import Case, Model
from equiv.case.document import Keys
from equiv.records.errors import EquivError
from equiv.reference import weights
from equiv.reference.onnx import OnnxModule
from equiv.stream.files import refuse_lfs_pointer
from equiv.torch_internals import MODULE_MEMBERS
from equiv.usercode import resolve


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def located(case: Case, keys: Keys) -> Iterator[None]:
    """Point our own complaints at these keys of the case file."""
    try:
        yield
    except EquivError as error:
        raise case.mistake(keys, str(error)) from None


def build(
    case: Case, spec: Model, keys: Keys, reference: nn.Module | None = None, for_calibration: bool = False
) -> nn.Module:
    # In eval mode, nn.Transformer layers otherwise run as one fused operator that no converter knows.
    torch.backends.mha.set_fastpath_enabled(False)
    with located(case, keys):
        if spec.file and spec.is_onnx:
            model: nn.Module = OnnxModule(spec.file, for_calibration)
        elif spec.file:
            model = load_file(spec.file)
        else:
            assert spec.factory is not None
            model = _construct(resolve(spec.factory, case), spec, case.seed)
    with located(case, (*keys, "weights")):
        if isinstance(spec.weights, Path):
            weights.load(model, weights.read(spec.weights))
        elif spec.weights and reference is not None:
            weights.load(model, reference.state_dict())
    model.eval()
    for parameter in model.parameters():
        if parameter.is_leaf:
            parameter.requires_grad_(False)
    return model


def _construct(factory: Callable[..., Any], spec: Model, seed: int) -> nn.Module:
    if isinstance(factory, nn.Module):
        return copy.deepcopy(factory)
    positional, named = copy.deepcopy((spec.args, {}) if isinstance(spec.args, list) else ([], spec.args))
    try:
        inspect.signature(factory).bind(*positional, **named)
    except TypeError as error:
        takes = inspect.signature(factory) if callable(factory) else "nothing, as it is no class or function"
        raise EquivError(f"{error}. The factory takes {takes}; 'args' gives {spec.args or 'nothing'}") from None
    seed_everything(seed)
    model = factory(*positional, **named)
    if not isinstance(model, nn.Module):
        raise EquivError(f"the factory returned a {type(model).__name__}; it must return a torch.nn.Module")
    return model


def load_file(path: Path) -> nn.Module:
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            if path.suffix.lower() != ".pt2":
                return torch.jit.load(file, map_location="cpu")  # type: ignore[no-any-return]
            model: nn.Module = torch.export.load(file).module()
    except Exception as error:
        raise EquivError(
            f"{path.name} is not a TorchScript or .pt2 file ({str(error).partition('. ')[0][:200]}); "
            "a checkpoint goes under 'weights', beside a 'factory'"
        ) from None
    # An exported program refuses to change mode, and exporters insist on asking.
    for refusal in ("train", "eval"):
        vars(model).pop(refusal, None)
    return model


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Returns a function that undoes whatever calls to the model have since left in its buffers and attributes."""
    plain = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    attributes = [(vars(module), _shallow(vars(module))) for module in plain]
    loose = [value for module in plain for value in vars(module).values() if isinstance(value, torch.Tensor)]
    tensors = [(tensor, tensor.clone()) for tensor in (*model.buffers(), *loose) if tensor.is_contiguous()]

    def restore() -> None:
        for current, saved in attributes:
            current.clear()
            current.update(_shallow(saved))
        for tensor, values in tensors:
            if tensor.shape == values.shape:
                tensor.detach().copy_(values)  # In place, as another buffer may be a view of it.
            else:
                tensor.data = values.clone()

    return restore


def _shallow(attributes: dict[str, Any]) -> dict[str, Any]:
    # Hooks and submodules are left shared: those are changed on purpose, by diagnosis and calibration.
    return {
        name: copy.copy(value) if type(value) in (list, dict) and name not in MODULE_MEMBERS else value
        for name, value in attributes.items()
    }
