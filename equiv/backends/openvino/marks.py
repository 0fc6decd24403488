"""Keeping some nodes of OpenVINO's model in float32.

A node's attribute `precise` holds both its weights and its arithmetic there. The converter's transformations drop that
attribute and hand on names, so a node is first marked in its name.
"""

from collections.abc import Callable, Sequence
from typing import Any

from equiv.backends.keeping import is_marked
from equiv.backends.quantizer import covers, require_matches

MARK = "float32/"
PRECISE = "precise_0"


def name_marked(decoder: Any) -> None:
    """Of a model that was exported under `marking`, before it is converted."""
    visit = decoder.visit_subgraph
    decoder.visit_subgraph = lambda visitor: visit(lambda operator: visitor(_naming(operator)))


def keep_marked(model: Any) -> None:
    _keep(model, lambda name: name.startswith(MARK))


def keep_named(model: Any, patterns: Sequence[str]) -> None:
    """Of a model that is an ONNX file, and so has no modules."""
    require_matches(patterns, [node.get_friendly_name() for node in model.get_ops()], "node")
    _keep(model, lambda name: any(covers(pattern, name) for pattern in patterns))


def _naming(operator: Any) -> Any:
    plain = operator.mark_node

    def marked(node: Any) -> Any:
        plain(node).set_friendly_name(MARK + node.get_friendly_name())
        return node

    is_traced = operator.decoder_type_name() == "ts"
    if is_marked(str(operator.graph_element.sourceRange()) if is_traced else operator.pt_module.stack_trace):
        operator.mark_node = marked
    return operator


def _keep(model: Any, is_named: Callable[[str], bool]) -> None:
    """So are the weights that a kept node reads, and what a transformation has put before it."""
    for node in reversed(model.get_ordered_ops()):
        readers = (reader.get_node() for output in node.outputs() for reader in output.get_target_inputs())
        follows_readers = node.get_type_name() == "Constant" or node.get_friendly_name() == node.get_name()
        if is_named(node.get_friendly_name()) or (follows_readers and any(map(_is_precise, readers))):
            node.get_rt_info()[PRECISE] = ""


def _is_precise(node: Any) -> bool:
    return PRECISE in node.get_rt_info()
