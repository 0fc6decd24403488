"""Compiling and running a model, in the precision that was asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from equiv.records.errors import CaseError, EquivError
from equiv.records.tensors import Arrays, Port, Signature, next_name
from equiv.sessions.contract import UNKNOWN, Asked, Declared, Execution, Session, is_arm
from equiv.sessions.openvino.devices import TYPES, VIRTUAL, guards, kind_of, listed_in
from equiv.sessions.openvino.variables import Variables
from equiv.sessions.positions import by_position

INTEGER_TYPES = {"i8", "u8", "i4", "u4", "nf4"}
# These compute nothing, so their type says nothing of the arithmetic.
MOVERS = {"Const", "Convert", "Input", "MemoryInput", "MemoryOutput", "Output", "Reorder", "Reshape"}


class OpenVinoSession(Session):
    def __init__(
        self,
        artifact: Path,
        signature: Signature,
        threads: int,
        precision: str,
        device_name: str,
        config: Mapping[str, str],
        fusion: bool,
    ) -> None:
        core = ov.Core()
        model = read(core, artifact)
        self._in = _name_ports(signature.inputs, model.inputs, "in")
        self._out = _name_ports(signature.outputs, model.outputs, "out")
        self._variables = Variables(model, signature, self._in)
        self.inputs = {name: _declared(model.inputs[index]) for name, index in self._in.items()}
        self.inputs |= self._variables.shown
        self.outputs = [*self._out, *map(next_name, self._variables.shown)]
        if not fusion:
            _keep_every_result(model)
        self._device_name = device_name
        self._is_quantized = _is_quantized(model)
        self._guards = guards(device_name, precision, threads, fusion)
        for kind, properties in self._guards.items():
            core.set_property(kind, properties)
        self._compiled = _compile(core, model, device_name, config)
        self._request = self._compiled.create_infer_request()

    def reset(self) -> None:
        self._variables.reset(self._request)

    def run(self, feed: Arrays) -> Arrays:
        for name, index in self._in.items():
            self._request.set_input_tensor(index, _tensor(feed[name], self._compiled.input(index).element_type))
        self._variables.write(self._request, feed)
        self._request.infer()
        results = {name: _array(self._request.get_output_tensor(index)) for name, index in self._out.items()}
        return results | self._variables.read(self._request)

    def execution(self) -> Execution:
        reported = self._compiled.get_property("EXECUTION_DEVICES")
        devices = [reported] if isinstance(reported, str) else list(reported)
        provider, kinds = " and ".join(devices), set(map(kind_of, devices))
        unmet: dict[Asked, str] = {}
        if (listed := listed_in(self._device_name)) and listed[0] not in kinds:
            unmet["device"] = (
                f"{listed[0]} was asked for and ran no part of the model; all went to {provider}. "
                "Check it on a 'device' that has one, or remove it from 'device_name'."
            )
        floats = self._float_types(kinds)
        computed_in = " and ".join(["int8", *floats] if self._is_quantized else floats) if floats else UNKNOWN
        is_arms_half = is_arm() and "CPU" in kinds and "float16" in floats
        return Execution(computed_in, provider, "arm" if is_arms_half else "ieee", unmet)

    def _float_types(self, kinds: set[str]) -> list[str]:
        """Empty if they are not known."""
        if "NPU" in kinds:  # It shows no layers, and its documentation gives it no other type.
            return ["float16"] if kinds == {"NPU"} else []
        try:
            layers = [node.get_rt_info() for node in self._compiled.get_runtime_model().get_ops()]
            types = {info["runtimePrecision"].astype(str) for info in layers if _computes(info)}
        except (RuntimeError, LookupError):  # Not every device shows its layers.
            return []
        # The CPU shows a fused group of layers with the type of its inputs, and narrows them inside it.
        if "CPU" in self._guards and any(info["layerType"].astype(str) == "Subgraph" for info in layers):
            types.add(self._guards["CPU"]["INFERENCE_PRECISION_HINT"])
        return sorted(name for name, short in TYPES.items() if short in types) or ["float32"]


open_session = OpenVinoSession


def read(core: Any, artifact: Path) -> Any:
    try:
        return core.read_model(artifact)
    except RuntimeError as error:
        problem = f"OpenVINO cannot read {artifact.name}. Name the .xml file, and keep its .bin beside it."
        raise EquivError(f"{problem}\n{reason(error)}") from None


def is_quantized(artifact: Path) -> bool:
    return _is_quantized(read(ov.Core(), artifact))


def _is_quantized(model: Any) -> bool:
    """Whether it rounds activations, or widens weights that are stored as small integers."""
    for node in model.get_ops():
        if node.get_type_name() == "FakeQuantize":
            return True
        if node.get_type_name() == "Convert" and node.get_element_type().is_real():
            source = node.input_value(0).get_node()
            if source.get_type_name() == "Constant" and source.get_element_type().get_type_name() in INTEGER_TYPES:
                return True
    return False


def reason(error: Exception) -> str:
    """OpenVINO's message, without the places in its own source that it passed through."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    return "\n".join(line for line in lines if not line.startswith("Exception from "))


def _compile(core: Any, model: Any, device_name: str, settings: Mapping[str, Any]) -> Any:
    try:
        return core.compile_model(model, device_name, settings)
    except RuntimeError as error:
        if not {kind_of(device_name), *listed_in(device_name)} <= {*VIRTUAL, *map(kind_of, core.available_devices)}:
            present = ", ".join(core.available_devices)
            raise EquivError(f"OpenVINO finds no device '{device_name}'; it has {present}") from None
        if unknown := [key for key in settings if f"nsupported property {key}" in str(error)]:
            raise CaseError(f"config: {device_name} has no property '{unknown[0]}'; remove it") from None
        raise EquivError(f"OpenVINO cannot compile the model for {device_name}.\n{reason(error)}") from None


def _keep_every_result(model: Any) -> None:
    """An operator whose result is also an output cannot be fused with the next. The first outputs keep their places."""
    varying = set()
    kept = []
    for node in model.get_ordered_ops():
        sources = {source.get_node().get_name() for source in node.input_values()}
        kind = node.get_type_name()
        if kind in ("Parameter", "ReadValue"):
            varying.add(node.get_name())
        elif sources & varying and kind not in ("Result", "Assign", "ShapeOf"):
            varying.add(node.get_name())
            kept += [output for output in node.outputs() if output.get_element_type().is_real()]
    model.add_results([ov.opset13.result(output) for output in kept])


def _name_ports(ports: Sequence[Port], theirs: Sequence[Any], prefix: str) -> dict[str, int]:
    """From the session's name of each tensor to its position. A tensor may have several names, or none."""
    numbered = [f"{prefix}{index}" for index in range(len(theirs))]
    if not any(tensor.get_names() for tensor in theirs):
        return {name: index for index, name in enumerate(by_position(ports, numbered))}
    found: dict[str, int] = {}
    for index, tensor in enumerate(theirs):
        own = sorted(tensor.get_names())
        known = [*own, tensor.get_node().get_friendly_name()]  # An input that is only returned keeps only the latter.
        choices = [*(port.name for port in ports if port.name in known), *own, numbered[index]]
        found[next(name for name in choices if name not in found)] = index
    return found


def _computes(info: Any) -> bool:
    return info["layerType"].astype(str) not in MOVERS


def _declared(port: Any) -> Declared:
    shape, element = port.get_partial_shape(), port.get_element_type()
    sizes = None if shape.rank.is_dynamic else tuple(size.get_length() if size.is_static else None for size in shape)
    if element.is_dynamic():
        return Declared(None, sizes)
    return Declared("float32" if element == ov.Type.bf16 else np.dtype(element.to_dtype()).name, sizes)


def _tensor(values: Any, element: Any) -> Any:
    """A copy, since the runtime may compute in place."""
    tensor = ov.Tensor(np.array(values, order="C"))
    if element != ov.Type.bf16:
        return tensor
    narrow = ov.Tensor(element, tensor.shape)
    tensor.copy_to(narrow)
    return narrow


def _array(tensor: Any) -> Any:
    if tensor.element_type == ov.Type.bf16:  # numpy is shown its bits as float16.
        return (np.asarray(tensor.data).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.array(tensor.data)
