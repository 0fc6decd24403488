"""Running the pnnx binary. Its Python wrappers will not do: they ignore the exit code and run generated code."""

import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn

from equiv.backends.contract import Program
from equiv.records.errors import EquivError
from equiv.sessions.ncnn.graph import batch_axes
from equiv.workers import ending

PARAM, WEIGHTS, SCRIPT, LOG = "model.ncnn.param", "model.ncnn.bin", "model_ncnn.py", "pnnx.log"
COMPLAINT = re.compile(r"not supported|unsupported|not exists|ignore|fallback|unknown(?! CPU)|failed|unexpected", re.I)


def convert(program: Program, directory: Path, binary: Path | None, arguments: Sequence[str]) -> Path:
    binary = binary or _installed_binary()
    # On Windows the log cannot be removed while a process that inherited it lives, so it stays out of `directory`.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        work = Path(scratch)
        log = _run(program, work, binary, arguments)
        for line in dict.fromkeys(filter(COMPLAINT.search, log.splitlines())):
            warnings.warn(f"pnnx: {line.strip()}", stacklevel=1)
        for name in (PARAM, WEIGHTS):
            shutil.move(work / name, directory)
        listed = batch_axes(work / SCRIPT)
        is_incomplete = any(f"in{index}" not in listed for index in range(len(program.signature.inputs)))
        if is_incomplete and not program.write_onnx:
            # The script leaves out an input that is only returned, and every later one. The graph that runs is the
            # one above; this one only tells the batch axes.
            _run(replace(program, module=_NoPassThrough(program.module)), work, binary, arguments)
        shutil.move(work / SCRIPT, directory)
    return directory / PARAM


class _NoPassThrough(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(~result if result.dtype == torch.bool else -result for result in self.module(*tensors))


def _installed_binary() -> Path:
    spec = find_spec("pnnx")
    found = shutil.which("pnnx", path=Path(spec.origin).parent) if spec and spec.origin else None
    if found is None:
        raise EquivError("the pnnx package has no binary; reinstall it, or name your own with the option 'pnnx'")
    return Path(found)


def _run(program: Program, work: Path, binary: Path, arguments: Sequence[str]) -> str:
    source = "model.onnx" if program.write_onnx else "model.pt"
    if program.write_onnx:
        program.write_onnx(work / source)
    else:
        with (work / source).open("wb") as file:
            torch.jit.save(program.trace(), file)
    # Fixed, relative names: pnnx splits on commas and pastes paths into Python source.
    command = [str(binary), source]
    for number, (flag, example) in enumerate(zip(("input", "input2"), program.examples, strict=False)):
        files = {f"{number}_{index}.npy": example[port.name] for index, port in enumerate(program.signature.inputs)}
        for name, values in files.items():
            np.save(work / name, values)
        command.append(f"{flag}={','.join(files)}")
    # Not a pipe: under Wine, a system process that pnnx wakes inherits it and keeps it open.
    with (work / LOG).open("wb") as log:
        done = subprocess.run([*command, *arguments], cwd=work, stdout=subprocess.DEVNULL, stderr=log)
    output = (work / LOG).read_text(errors="replace")
    if done.returncode or not (work / PARAM).is_file():
        how = ending(done.returncode) if done.returncode else "wrote no model"
        lines = [line for line in output.splitlines() if line.strip() and not line.startswith("frame #")]
        raise EquivError("\n".join([f"pnnx {how}.", "The end of its output:", *lines[-12:]]))
    return output
