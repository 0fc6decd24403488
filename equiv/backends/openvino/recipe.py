"""From a module to OpenVINO's model. Bug scripts hold this code, so it needs nothing of ours."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from equiv.records.errors import EquivError


def decoder_of(source: torch.nn.Module | torch.export.ExportedProgram, example: Sequence[torch.Tensor]) -> Any:
    """A module is traced."""
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    if isinstance(source, torch.nn.Module):
        tracing = {"check_trace": False}  # That check fails on a model that hides state.
        return TorchScriptPythonDecoder(source, example_input=example, trace_kwargs=tracing)
    return TorchFXPythonDecoder.from_exported_program(source)


def to_openvino(
    decoder: Any, inputs: Mapping[str, tuple[Sequence[int], str]], outputs: Sequence[str], transformations: bool
) -> Any:
    """`inputs` has each input's shape, with -1 for a dynamic axis, and its type."""
    import openvino as ov

    declared = [(ov.PartialShape(sizes), ov.Type(np.dtype(dtype))) for sizes, dtype in inputs.values()]
    model = ov.convert_model(decoder, input=declared) if transformations else untransformed(decoder, declared)
    separate_returned_inputs(model)
    name_tensors(model.inputs, inputs)
    name_tensors(model.outputs, outputs)
    return model


def untransformed(decoder: Any, declared: Sequence[tuple[Any, Any]]) -> Any:
    """What `convert_model` starts with. It has no switch for what it does next."""
    from openvino import Model
    from openvino.frontend import FrontEndManager

    frontend = FrontEndManager().load_by_framework("pytorch")
    source = frontend.load(decoder)
    for place, (shape, element) in zip(source.get_inputs(), declared, strict=True):
        source.set_partial_shape(place, shape)
        source.set_element_type(place, element)
    return Model(frontend.convert(source))


def separate_returned_inputs(model: Any) -> None:
    """An input that is only returned would be saved under its output's name. A cast to its own type keeps both."""
    from openvino import opset13

    for result in model.get_results():
        source = result.input_value(0)
        if source.get_node().get_type_name() == "Parameter":
            same = opset13.convert(source, source.get_element_type())
            result.input(0).replace_source_output(same.output(0))
    model.validate_nodes_and_infer_types()  # Until then a result shares its names with its former source.


def name_tensors(tensors: Sequence[Any], names: Collection[str]) -> None:
    if len(tensors) != len(names):
        raise EquivError(f"the converter made {len(tensors)} tensors of these {len(names)}: {', '.join(names)}")
    for tensor, name in zip(tensors, names, strict=True):
        tensor.get_tensor().set_names({name})
