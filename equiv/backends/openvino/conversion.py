"""From a PyTorch module or an ONNX file to OpenVINO's .xml and .bin."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import openvino as ov
from openvino.frontend import FrontEndManager, OpConversionFailure

from equiv.backends.contract import Program
from equiv.backends.exporting import explaining_dynamic_axes
from equiv.backends.openvino import sizes_of
from equiv.records.errors import EquivError
from equiv.records.tensors import Port
from equiv.sessions.openvino.session import reason


def convert(program: Program, path: Path, exporter: str, transformations: bool, in_float16: bool) -> None:
    with TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
        try:
            if program.write_onnx:
                program.write_onnx(source := Path(scratch, "model.onnx"))
                model = _from_onnx(source, transformations)
            else:
                from_module = partial(_from_module, exporter=exporter, transformations=transformations)
                model = explaining_dynamic_axes(from_module, program, "OpenVINO")
        except OpConversionFailure as error:
            raise EquivError(_refusal(error)) from None
        ov.save_model(model, path, compress_to_fp16=in_float16)
        del model  # It maps the ONNX file's weights, and Windows cannot remove an open file.


def _from_onnx(source: Path, transformations: bool) -> Any:
    """The file keeps its own names and shapes."""
    return ov.convert_model(source) if transformations else ov.Core().read_model(source)


def _from_module(program: Program, exporter: str, transformations: bool) -> Any:
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    ports = program.signature.inputs
    if exporter == "dynamo":
        decoder = TorchFXPythonDecoder.from_exported_program(program.export())
    else:
        tracing = {"check_trace": False}  # That check fails on a model that hides state, and ours is the sharper.
        decoder = TorchScriptPythonDecoder(program.module, example_input=program.tensors(), trace_kwargs=tracing)
    if transformations:
        model = ov.convert_model(decoder, input=[(ov.PartialShape(sizes_of(port)), _type(port)) for port in ports])
    else:
        model = _untransformed(decoder, ports)
    _separate_returned_inputs(model)
    _name(model.inputs, ports)
    _name(model.outputs, program.signature.outputs)
    return model


def _untransformed(decoder: Any, ports: Sequence[Port]) -> Any:
    """What `convert_model` starts with. It has no switch for what it does next."""
    frontend = FrontEndManager().load_by_framework("pytorch")
    source = frontend.load(decoder)
    for place, port in zip(source.get_inputs(), ports, strict=True):
        source.set_partial_shape(place, ov.PartialShape(sizes_of(port)))
        source.set_element_type(place, _type(port))
    return ov.Model(frontend.convert(source))


def _type(port: Port) -> Any:
    return ov.Type(np.dtype(port.dtype))


def _separate_returned_inputs(model: Any) -> None:
    """An input that is only returned would be saved under its output's name. A cast to its own type keeps both."""
    for result in model.get_results():
        source = result.input_value(0)
        if source.get_node().get_type_name() == "Parameter":
            same = ov.opset13.convert(source, source.get_element_type())
            result.input(0).replace_source_output(same.output(0))
    model.validate_nodes_and_infer_types()  # Until then a result shares its names with its former source.


def _name(tensors: Sequence[Any], ports: Sequence[Port]) -> None:
    if len(tensors) != len(ports):
        names = ", ".join(port.name for port in ports)
        raise EquivError(f"the converter made {len(tensors)} tensors of these {len(ports)}: {names}")
    for tensor, port in zip(tensors, ports, strict=True):
        tensor.get_tensor().set_names({port.name})


def _refusal(error: Exception) -> str:
    """The operators that failed, and why. The converter's own message spreads that over a page."""
    log = reason(error).partition("To facilitate the conversion")[0].strip()
    listed = re.findall(r"^-- (?:Conversion is failed for|No conversion rule found for operations): (.*)", log, re.M)
    operators = [name for name in ", ".join(listed).split(", ") if name not in ("", "SequenceMark")]
    if not operators:
        return f"OpenVINO cannot convert the model.\n{log}"
    reasons = dict.fromkeys(re.findall(r"^\[\w+ Frontend\] (.*)", log, re.M))
    return "\n".join([f"OpenVINO cannot convert {', '.join(operators)}.", *reasons])
