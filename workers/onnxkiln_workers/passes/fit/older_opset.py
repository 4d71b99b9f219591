"""Lower a model's opset in place, as far as its nodes allow.

A node can go back if the older operator takes its types and what it asks of it. Constant inputs
become attributes again, and attributes at their defaults go. Gelu is written out.
"""

import math
from typing import Any

import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building
from onnxkiln_workers.passes.editing.opset import CHANGED

# Values of old attributes, with the opset that brought them.
_CHOICES = {
    ("reduction", "max"): 18,
    ("reduction", "min"): 18,
    ("mode", "wrap"): 19,
    ("coordinate_transformation_mode", "half_pixel_symmetric"): 19,
}


def lower_opset(facts: Facts, wanted: int) -> None:
    model = facts.model
    standard = [node for node in model.graph.all_nodes() if not node.domain]
    lower = range(wanted, facts.opset)
    opset = next((n for n in lower if all(goes_back(facts, node, n) for node in standard)), None)
    if opset is None:
        return
    with building(model, NodeBuilder) as builders:
        for builder in builders:
            for node in (node for node in builder.find() if not node.domain):
                node.version = None
                if _is_written_out(node, opset):
                    _write_out_gelu(facts, builder, node)
                elif onnx.defs.has(node.op_type):
                    _restate(facts, builder, node, opset)
    model.opset_imports[""] = opset


def goes_back(facts: Facts, node: ir.Node, opset: int) -> bool:
    if not onnx.defs.has(node.op_type):
        return True  # one of onnxruntime's own, registered for every opset
    if _is_written_out(node, opset):
        return facts.dtype(node.inputs[0]) is not None
    if not onnx.defs.has(node.op_type, opset):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, each) for each in (opset, facts.opset))
    if old.since_version == new.since_version:
        return True
    if opset < CHANGED.get(node.op_type, 0) <= facts.opset or not _takes_the_types(
        facts, node, old
    ):
        return False
    for index in _newer_inputs(node, old, new):
        name = new.inputs[index].name
        if name not in old.attributes or not dims.static(facts.sizes(node.inputs[index])):
            return False
    for name, attribute in node.attributes.items():
        if isinstance(attribute.value, str) and opset < _CHOICES.get((name, attribute.value), 0):
            return False
        if name == "num_outputs" and name not in old.attributes:
            return _split_sizes(facts, node) is not None
        if name not in old.attributes and attribute.value != _default(new, name):
            return False
    return True


def _restate(facts: Facts, builder: NodeBuilder, node: ir.Node, opset: int) -> None:
    old, new = (onnx.defs.get_schema(node.op_type, each) for each in (opset, facts.opset))
    if old.since_version == new.since_version:
        return
    for index in _newer_inputs(node, old, new):
        name, entries = new.inputs[index].name, dims.static(facts.sizes(node.inputs[index]))
        node.attributes[name] = ir.AttrInt64s(name, entries or ())
    if len(new.inputs) > len(old.inputs):
        node.resize_inputs(min(len(node.inputs), len(old.inputs)))
    if "num_outputs" in node.attributes and "num_outputs" not in old.attributes:
        node.resize_inputs(2)
        node.replace_input_with(1, builder.ints(*_split_sizes(facts, node) or ()))
    for name in {*node.attributes} - {*old.attributes}:
        del node.attributes[name]


def _newer_inputs(node: ir.Node, old: Any, new: Any) -> list[int]:
    return [n for n in range(len(old.inputs), len(new.inputs)) if nodes.operand(node, n)]


def _takes_the_types(facts: Facts, node: ir.Node, schema: Any) -> bool:
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    pairs = [
        *zip(node.inputs, schema.inputs, strict=False),
        *zip(node.outputs, schema.outputs, strict=False),
    ]
    return all(
        any(f"({dtype.name.lower()})" in kind for kind in allowed.get(own.type_str, [own.type_str]))
        for value, own in pairs
        if (dtype := facts.dtype(value)) is not None
    )


def _default(schema: Any, name: str) -> object:
    default = schema.attributes[name].default_value if name in schema.attributes else None
    return ir.serde.deserialize_attribute(default).value if default and default.type else None


def _split_sizes(facts: Facts, node: ir.Node) -> list[int] | None:
    """The last part is the shorter one."""
    shape, parts = facts.shape(node.inputs[0]), len(node.outputs)
    if not shape or not isinstance(total := shape[nodes.attribute(node, "axis", 0)], int):
        return None
    each = math.ceil(total / parts)
    return [each] * (parts - 1) + [total - each * (parts - 1)]


def _is_written_out(node: ir.Node, opset: int) -> bool:
    return node.op_type == "Gelu" and not onnx.defs.has("Gelu", opset)


def _write_out_gelu(facts: Facts, builder: NodeBuilder, node: ir.Node) -> None:
    """As PyTorch's exporter spells it, which runtimes fuse again."""
    (x,) = nodes.operands(node)

    def number(value: float) -> ir.Value:
        return builder.constant(value, facts.dtype(x))

    if nodes.attribute(node, "approximate") == "tanh":
        cube = builder.op("Mul", builder.op("Pow", x, number(3)), number(0.044715))
        inner = builder.op("Mul", builder.op("Add", x, cube), number(math.sqrt(2 / math.pi)))
        curve = builder.op("Tanh", inner)
    else:
        curve = builder.op("Erf", builder.op("Div", x, number(math.sqrt(2))))
    twice = builder.op("Mul", x, builder.op("Add", curve, number(1)))
    builder.replace(node.outputs[0], builder.op("Mul", twice, number(0.5)))
