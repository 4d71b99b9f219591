"""The elements of an integer scalar or short vector, from the facts about the node's inputs."""

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes, shape_rules, slicing
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.table import FactTable

_ARITHMETIC = nodes.COMPARISONS | {*("Add Sub Mul Div Mod Neg Min Max Where Not And Or").split()}


def infer(facts: FactTable, node: ir.Node, shape: Shape | None) -> Shape | None:
    kind, fixed = nodes.kind(node), dims.static(shape)
    if fixed is None or len(fixed) > 1 or not node.inputs:
        return None
    if kind == "Shape":
        source = facts.shape(node.inputs[0])
        return source and source[shape_rules.shape_window(node)]
    if kind == "Size":
        source = facts.shape(node.inputs[0])
        return None if source is None else (dims.product(source),)
    inputs = [facts.sizes(value) for value in nodes.operands(node)]
    if kind == "Gather" and inputs[0] is None:
        return _picked_from_unlisted(facts, node)
    known = [sizes for sizes in inputs if sizes is not None]
    if len(known) < len(inputs):
        return None
    if kind in nodes.RESHAPES:
        return known[0]
    if kind == "Cast":
        target = nodes.attribute(node, "to")
        fits = target == ir.DataType.INT32 and all(map(_fits_int32, known[0]))
        return known[0] if fits or target == ir.DataType.INT64 else None
    if kind == "Concat":
        return tuple(entry for sizes in known for entry in sizes)
    if kind == "ReduceProd":
        return (dims.product(known[0]),)
    if kind == "Gather" and (indices := dims.static(known[1])) is not None:
        in_range = all(-len(known[0]) <= index < len(known[0]) for index in indices)
        return tuple(known[0][index] for index in indices) if in_range else None
    if kind == "Slice" and (spans := slicing.spans(facts, node)):
        start, step = spans[0].start, spans[0].step
        return known[0][start::step][: fixed[0]] if isinstance(start, int) else None
    if kind in _ARITHMETIC:
        rows = ([sizes[i % len(sizes)] for sizes in known] for i in range((*fixed, 1)[0]))
        return tuple(_entry(facts, node, row) for row in rows)
    return None


def _fits_int32(entry: Dim) -> bool:
    return abs(dims.constant_term(entry)) < 2**31 and not dims.is_data(entry)


def _picked_from_unlisted(facts: FactTable, gather: ir.Node) -> Shape | None:
    """One size of a tensor whose rank is unknown, or an end of a range of symbolic length."""
    indices = dims.static(facts.sizes(gather.inputs[1]))
    if indices is None:
        return None
    if (shape := nodes.made_by(gather.inputs[0], "Shape")) and not shape.attributes:
        return tuple(facts.symbols.size(shape.inputs[0], index) for index in indices)
    if counted := nodes.made_by(gather.inputs[0], "Range"):
        match [facts.sizes(value) for value in counted.inputs]:
            case [(start,), (end,), (1,)]:
                return tuple((end if index < 0 else start) + index for index in indices)
    return None


def compare(kind: str, left: Dim, right: Dim) -> bool | None:
    """The comparison's result, if it is the same at every size."""
    if kind in ("Less", "LessOrEqual"):
        left, right = right, left
    excess = left - right
    if kind == "Equal":
        differs = dims.never_negative(excess - 1) or dims.never_negative(-excess - 1)
        return True if excess == 0 else False if differs else None
    if kind in ("Greater", "Less"):
        excess = excess - 1
    if dims.never_negative(excess):
        return True
    return False if dims.never_negative(-excess - 1) else None


def _entry(facts: FactTable, node: ir.Node, row: list[Dim]) -> Dim:
    kind = node.op_type
    if kind in nodes.COMPARISONS and (result := compare(kind, *row)) is not None:
        return int(result)
    match kind, row:
        case "Add", [a, b]:
            return a + b
        case "Sub", [a, b]:
            return a - b
        case "Mul", [a, b]:
            return a * b
        case "Neg", [a]:
            return -a
        case "Not", [int(a)]:
            return 1 - a
        case "And", [int(a), int(b)]:
            return a & b
        case "Or", [int(a), int(b)]:
            return a | b
        case "Where", [int(condition), a, b]:
            return a if condition else b
        case "Div", [int(a), int(b)] if b:
            return abs(a) // abs(b) * (1 if a * b >= 0 else -1)
        case "Mod", [int(a), int(b)] if b > 0 and (a >= 0 or not nodes.attribute(node, "fmod")):
            return a % b
        case "Div" | "Mod", [a, b] if (quotient := dims.exact_quotient(a, b)) is not None:
            return quotient if kind == "Div" else 0
        case "Min" | "Max", [a, b] if dims.never_negative(a - b) or dims.never_negative(b - a):
            return a if dims.never_negative(a - b) == (kind == "Max") else b
    key = nodes.signature(node), *row
    is_size = all(map(dims.never_negative, row))
    return facts.symbols.size(*key) if is_size else facts.symbols.number(*key)
