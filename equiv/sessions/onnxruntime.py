"""Running an ONNX file in ONNX Runtime, and finding out where and in which type its nodes ran."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime

from equiv.records.arithmetic import Arithmetic
from equiv.records.errors import EquivError
from equiv.records.tensors import Arrays, Signature
from equiv.sessions.contract import MIXED, Declared, Execution, Session, is_arm
from equiv.sessions.onnx_operators import MOVERS, is_quantized_operator

CPU = "CPUExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# Left alone, CUDA multiplies float32 matrices with 10 bits of mantissa.
PROVIDER_DEFAULTS = {"CUDAExecutionProvider": {"use_tf32": "0"}}


class OnnxSession(Session):
    def __init__(
        self,
        artifact: Path,
        signature: Signature,
        threads: int,
        optimization: str,
        providers: Mapping[str, Mapping[str, str]],
        session_entries: Mapping[str, str],
    ) -> None:
        with_options = providers_with_options(providers)
        chosen = dict(with_options)
        self._first_provider = next(iter(chosen))
        self._execution: Execution | None = None
        self._idleness = ""
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVELS[optimization])
        settings.intra_op_num_threads = threads
        settings.log_severity_level = 4  # Its errors are raised as well as logged.
        for key, value in session_entries.items():
            settings.add_session_config_entry(key, value)
        # Only a profile tells which nodes were handed to the CPU, or to float32 kernels.
        self._profiles = TemporaryDirectory()
        settings.enable_profiling = True
        settings.profile_file_prefix = str(Path(self._profiles.name, "profile"))
        self._session = onnxruntime.InferenceSession(str(artifact), settings, with_options, enable_fallback=0)
        self._session.disable_fallback()
        if failed := [name for name in chosen if name not in self._session.get_providers()]:
            raise EquivError(f"{failed[0]} is installed but did not start")
        self.inputs = {port.name: _declared(port) for port in self._session.get_inputs()}
        self.outputs = [port.name for port in self._session.get_outputs()]

    def run(self, feed: Arrays) -> Arrays:
        results = dict(zip(self.outputs, self._session.run(None, feed), strict=True))
        if self._execution is None:
            self._study_first_step()
        if self._idleness:
            raise EquivError(self._idleness)
        return results

    def execution(self) -> Execution:
        return self._execution or Execution()

    def _study_first_step(self) -> None:
        with self._profiles:
            events = json.loads(Path(self._session.end_profiling()).read_text(encoding="utf-8", errors="replace"))
        nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
        providers = sorted({node["provider"] for node in nodes})
        kernels = {(node["provider"], _type_computed_in(node)) for node in nodes if node["op_name"] not in MOVERS}
        types = {name for _, name in kernels}
        computed_in = "float32" if "float16" not in types else MIXED if "float32" in types else "float16"
        if any(is_quantized_operator(node["op_name"]) for node in nodes):
            computed_in = f"int8 and {computed_in}"
        arithmetic: Arithmetic = "arm" if (CPU, "float16") in kernels else "ieee"
        self._execution = Execution(computed_in, " and ".join(providers), arithmetic)
        if self._first_provider not in (CPU, *providers):
            self._idleness = (
                f"{self._first_provider} was asked for and ran no node of the model; all went to "
                f"{self._execution.provider}. Use operators that it supports, or remove it from 'providers'."
            )


open_session = OnnxSession


def providers_with_options(providers: Mapping[str, Mapping[str, str]]) -> list[tuple[str, dict[str, str]]]:
    chosen = {_provider_name(asked): options for asked, options in providers.items()}
    return [(name, {**PROVIDER_DEFAULTS.get(name, {}), **options}) for name, options in chosen.items()]


def _provider_name(asked: str) -> str:
    available = {name.lower(): name for name in onnxruntime.get_available_providers()}
    name = available.get(asked.lower().removesuffix("executionprovider") + "executionprovider")
    if name is None:
        raise EquivError(f"this ONNX Runtime has no provider '{asked}'; it has {', '.join(available.values())}")
    return str(name)


def _type_computed_in(node: Mapping[str, Any]) -> str | None:
    """None for a node of integers."""
    types = {name for tensor in node.get("output_type_shape", ()) for name in tensor}
    if "float16" in types and (is_arm() or node["provider"] != CPU):
        return "float16"
    return "float32" if types & {"float", "float16"} else None  # On x86, the few float16 kernels only convert.


def _declared(port: Any) -> Declared:
    element = port.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in port.shape)
    # An input of unknown rank looks like a scalar here.
    return Declared({"float": "float32", "double": "float64"}.get(element, element), shape or None)
