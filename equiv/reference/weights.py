"""Checkpoints as people save them, read without running code."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import nn

from equiv.records.errors import EquivError
from equiv.stream.files import refuse_lfs_pointer

WRAPPERS = ("model", "state_dict", "model_state_dict")


def _inert_types() -> list[Any]:
    """What training scripts keep beside the weights. Building any of these does nothing else."""
    paths = [
        (kind, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for kind, name in ((PurePosixPath, "PosixPath"), (PureWindowsPath, "WindowsPath"))
    ]
    scalar = np.float64().__reduce__()[0]
    numbers = [type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "bool")]
    return [argparse.Namespace, *paths, scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *numbers]


def read(path: Path) -> Mapping[str, Any]:
    refuse_lfs_pointer(path)
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals(_inert_types()):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        found = f"needs to run code ({culprit[1]})" if culprit else "is not a plain checkpoint"
        raise EquivError(f"{path.name} {found}; save `model.state_dict()` alone, or as safetensors") from None
    except Exception as error:
        raise EquivError(f"{path.name} cannot be read as a checkpoint: {str(error)[:300]}") from None
    while isinstance(saved, Mapping) and (keys := [key for key in WRAPPERS if isinstance(saved.get(key), Mapping)]):
        saved = saved[keys[0]]
    if not isinstance(saved, Mapping):
        raise EquivError(f"{path.name} holds a {type(saved).__name__}; save a state dict")
    return saved


def load(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Strictly, apart from the prefix that a training wrapper adds and tied weights that were saved once."""
    own = model.state_dict()
    weights = {str(name): value for name, value in weights.items()}
    for prefix in ("module.", "_orig_mod.", "model."):
        if all(name.startswith(prefix) for name in weights) and not weights.keys() & own.keys():
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    loaded = {own[name].data_ptr(): weights[name] for name in weights.keys() & own.keys() if torch.is_tensor(own[name])}
    for name, value in own.items():
        if name not in weights and torch.is_tensor(value) and value.numel() and value.data_ptr() in loaded:
            weights[name] = loaded[value.data_ptr()]
    try:
        outcome = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise EquivError(f"the weights do not fit the model; check 'args'.\n{str(error)[:1500]}") from None
    if outcome.missing_keys or outcome.unexpected_keys:
        raise EquivError(
            "the weights do not fit the model; check 'args', or load them in a 'factory' function.\n"
            f"  only in the model:   {_some(outcome.missing_keys)}\n"
            f"  only in the weights: {_some(outcome.unexpected_keys)}"
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "") if names else "nothing"
