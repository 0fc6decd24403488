"""Stored values of a tensor. Reading them runs no code."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from equiv.case import Tensor
from equiv.records.errors import EquivError, LfsPointer, suggest
from equiv.records.tensors import Array

LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise LfsPointer(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def stored_values(name: str, tensor: Tensor) -> Array:
    """The tensor's `file` or `values`, in its dtype."""
    try:
        values = _read(name, tensor, tensor.file) if tensor.file else np.asarray(tensor.values)
    except EquivError:
        raise
    except Exception as error:  # Each reader has errors of its own.
        raise EquivError(f"{tensor.file or 'the values'} cannot be read: {error}") from None
    return convert(values, tensor.dtype, "set 'dtype' to match")


def convert(values: Array, dtype: str, fix: str) -> Array:
    """Floats may be rounded; whole numbers and booleans must come out the same."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind not in "fiub":
        raise EquivError(f"expected numbers, got {values.dtype}")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, values):
        raise EquivError(f"these {values.dtype} values do not fit {dtype}; {fix}")
    return converted


def _read(name: str, tensor: Tensor, path: Path) -> Array:
    refuse_lfs_pointer(path)
    match path.suffix.lower():
        case ".npy":
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        case ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return np.asarray(archive[_pick(name, tensor, archive.files)])
        case ".safetensors":
            from safetensors import safe_open

            with safe_open(path, "np") as archive:
                return np.asarray(archive.get_tensor(_pick(name, tensor, archive.keys())))
        case ".wav":
            return _read_audio(tensor, path)
    raise EquivError(f"{path.name} is not a .npy, .npz, .safetensors or .wav file; convert it to one")


def _pick(name: str, tensor: Tensor, keys: Collection[str]) -> str:
    if tensor.key is None and len(keys) == 1:
        return next(iter(keys))
    key = tensor.key or name
    if key not in keys:
        raise EquivError(f"{tensor.file} has no tensor '{key}'; name one with 'key'. {suggest(key, keys)}")
    return key


def _read_audio(tensor: Tensor, path: Path) -> Array:
    import soundfile

    axis = tensor.time_axis
    if axis is None or tensor.shape is None:
        raise EquivError("audio is cut along a 'time' axis; name one in the 'shape'")
    samples, rate = soundfile.read(path, dtype="int16" if tensor.dtype == "int16" else "float32", always_2d=True)
    channels = samples.shape[1]
    if tensor.channel is not None:
        if tensor.channel >= channels:
            raise EquivError(f"{path.name} has {channels} channel(s), so 'channel' must be below that")
        samples = samples[:, [tensor.channel]]
    if tensor.rate not in (None, rate):
        if not tensor.resample:
            raise EquivError(f"{path.name} is at {rate} Hz, but 'rate' is {tensor.rate} Hz; add 'resample: true'")
        import soxr

        samples = soxr.resample(samples, rate, tensor.rate)
    others = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    if samples.shape[1] > 1 and samples.shape[1] not in others:
        shape = ", ".join(map(str, tensor.shape))
        raise EquivError(f"{path.name} has {channels} channels, but the shape is [{shape}]; pick one with 'channel: 0'")
    if samples.shape[1] == 1 and any(isinstance(size, int) and size > 1 for size in others):
        shape = ", ".join(map(str, tensor.shape))
        raise EquivError(f"{path.name} gives 1 channel of samples, but the shape is [{shape}]; change the 'shape'")
    channels_last = samples.shape[1] not in tensor.shape[:axis]
    return np.asarray(samples if channels_last else samples.T)
