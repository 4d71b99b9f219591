"""Raise a model's opset in place, so that it may use newer standard operators.

ONNX's converter copies the whole model and cannot see into an `If` that reads outer values.
Between these opsets nearly every change only widens types or turns an attribute into an input.
"""

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.targets import Target

# The oldest opset that the passes write nodes for, and from which the model can be raised.
OLDEST = 11
# The first with Attention, RotaryEmbedding and RMSNormalization.
MODERN = 23
# Operators whose meaning or defaults changed, with the opset that changed them.
CHANGED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}
# Before opset 13 these flattened all axes from `axis` on.
_FLATTENED = ("Hardmax", "LogSoftmax", "Softmax")


def obstacle(facts: Facts, target: Target, to: int = MODERN) -> str | None:
    """Why the model cannot be raised, or None if it can."""
    opset = facts.opset
    if opset >= to:
        return None
    if target.max_opset < to:
        return f"{target.name} runs no opset above {target.max_opset}"
    if opset < OLDEST:
        return f"the model's opset, {opset}, is older than {OLDEST}"
    for node in facts.model.graph.all_nodes():
        if to >= MODERN and nodes.kind(node) in target.old_opsets_only:
            return f"{target.name} cannot run the model's {node.op_type} in opset {to}"
        if not node.domain and _changes_meaning(facts, node, to):
            return f"the model's {node.op_type} means something else in opset {to}"
    return None


def raise_to(facts: Facts, to: int = MODERN) -> None:
    """Call only when there is no `obstacle`."""
    model, opset = facts.model, facts.opset
    if opset >= to:
        return
    for node in list(model.graph.all_nodes()):
        if node.domain or not onnx.defs.has(node.op_type, to):
            continue
        node.version = None
        for name, index in _now_inputs(node, to).items():
            _move_to_input(node, name, index)
        if node.op_type in _FLATTENED and opset < 13:
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
        if node.op_type == "Split" and opset < 18 <= to and nodes.operand(node, 1) is None:
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
    model.opset_imports[""] = to
    imports = [onnx.helper.make_opsetid("", to)]
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(imports))


def _changes_meaning(facts: Facts, node: ir.Node, to: int) -> bool:
    if not onnx.defs.has(node.op_type, to):
        return False  # one of onnxruntime's own, registered for every opset
    if facts.opset < CHANGED.get(node.op_type, 0) <= to:
        return True
    if node.op_type in _FLATTENED and facts.opset < 13:
        rank = facts.rank(node.inputs[0])
        return nodes.attribute(node, "axis", 1) not in (-1, rank - 1)
    if nodes.attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        return True
    schema = onnx.defs.get_schema(node.op_type, to)
    return schema.deprecated or bool(
        {*node.attributes} - {*schema.attributes, *_now_inputs(node, to)}
    )


def _now_inputs(node: ir.Node, to: int) -> dict[str, int]:
    if not node.attributes:
        return {}
    inputs = onnx.defs.get_schema(node.op_type, to).inputs
    return {each.name: index for index, each in enumerate(inputs) if each.name in node.attributes}


def _move_to_input(node: ir.Node, name: str, index: int) -> None:
    content = node.attributes.pop(name).value
    array = np.array(content, np.float32 if isinstance(content, float) else np.int64)
    tensor = ir.Tensor(array)
    value = ir.val(f"{node.outputs[0].name}/{name}", tensor.dtype, tensor.shape, const_value=tensor)
    assert node.graph is not None
    node.graph.register_initializer(value)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
