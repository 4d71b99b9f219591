"""The type and shape of a node's outputs, from the facts about its inputs.

Rules here cover the operators that do arithmetic on sizes. ONNX's own inference does the rest.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest

import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes, slicing
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.table import FactTable

Typed = tuple[ir.DataType | None, Shape | None]

_KEEPS_SHAPE = nodes.UNARY | {
    "PRelu",
    *(
        "CastLike Clip CumSum LogSoftmax RMSNormalization RotaryEmbedding ScatterElements "
        "ScatterND SimplifiedLayerNormalization Softmax Trilu LayerNormalization"
    ).split(),
    *(
        f"com.microsoft.{name}"
        for name in (
            "BiasGelu FastGelu Gelu MoE QMoE QuickGelu RotaryEmbedding SkipLayerNormalization "
            "SkipSimplifiedLayerNormalization"
        ).split()
    ),
}
_MAX_ADDED_MASKS = 3
_BOOLEAN = nodes.COMPARISONS | {"IsInf", "IsNaN"}


def infer(facts: FactTable, node: ir.Node) -> list[Typed]:
    kind = nodes.kind(node)
    if kind == "Constant":
        return [(None, None)]
    if kind == "If":
        return _if(facts, node)
    dtype = _dtype(facts, node)
    if kind in _KEEPS_SHAPE:
        return [(dtype, facts.shape(node.inputs[0]))]
    if kind in nodes.BROADCASTING:
        return [(dtype, broadcast(facts, [facts.shape(value) for value in node.inputs]))]
    if kind in nodes.ATTENTION:
        return [(dtype, shape) for shape in _attention(facts, node)]
    if kind in _RULES and (shape := _RULES[kind](facts, node)) is not None:
        return [(dtype, shape)]
    return _ask_onnx(facts, node)


def broadcast(facts: FactTable, shapes: Sequence[Shape | None]) -> Shape | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        # A mask whose rank nobody declared is assumed not to outgrow the scores that it meets.
        facts.symbols.ambiguities += 1
        if not facts.symbols.assumes_equal or max(map(len, known), default=0) < 4:
            return None
    if len(set(known) - {()}) <= 1:
        return max(known, key=len)
    columns = zip_longest(*map(reversed, known), fillvalue=1)
    return tuple(facts.symbols.broadcast(column) for column in columns)[::-1]


def _dtype(facts: FactTable, node: ir.Node) -> ir.DataType | None:
    kind = nodes.kind(node)
    if kind in _BOOLEAN:
        return ir.DataType.BOOL
    if kind == "Cast":
        return ir.DataType(nodes.attribute(node, "to"))
    if kind == "Shape":
        return ir.DataType.INT64
    if kind == "ConstantOfShape":
        return ir.DataType.from_numpy(nodes.fill(node).dtype)
    if kind == "com.microsoft.GatherBlockQuantized":
        return facts.dtype(node.inputs[2])
    if kind in ("Where", "CastLike", "RMSNormalization"):
        return facts.dtype(node.inputs[1]) or facts.dtype(node.inputs[-1])
    if kind in ("Add", "Sub", "Mul", "Div", "MatMul", "LayerNormalization"):
        return facts.dtype(node.inputs[0]) or facts.dtype(node.inputs[1])
    return facts.dtype(nodes.operand(node, 0))


def _reshape(facts: FactTable, node: ir.Node) -> Shape | None:
    source, target = facts.shape(node.inputs[0]), facts.sizes(nodes.operand(node, 1))
    if target is None:
        return None
    result: list[Dim] = []
    unread = []
    for axis, entry in enumerate(target):
        if entry == 0 and not nodes.attribute(node, "allowzero"):
            copied = source[axis] if source else facts.symbols.size(node.inputs[0], axis)
            result.append(copied)
            continue
        if entry == -1 or not dims.never_negative(entry):
            unread.append(axis)
            entry = facts.symbols.size("reshape", source or node.inputs[0], target, axis)
        result.append(entry)
    if len(unread) == 1:
        axis = unread[0]
        others = dims.product(result[:axis] + result[axis + 1 :])
        quotients = (dims.exact_quotient(total, others) for total in _element_counts(facts, node))
        solved = next((size for size in quotients if size is not None), None)
        result[axis] = solved or _hinted(facts, result, axis) or result[axis]
        if source is not None and solved is None:
            _note_the_usual(facts, source, result, axis)
    if source is not None:
        facts.symbols.same_count(source, tuple(result))
    return tuple(result)


def _note_the_usual(facts: FactTable, source: Shape, result: list[Dim], axis: int) -> None:
    """`view(rows, -1, width)` takes for granted that no broadcast has added to the rows."""
    members, others = facts.symbols.members, result[:axis] + result[axis + 1 :]
    meant = (next((n for n in others if members(n) <= members(size)), size) for size in source)
    if usual := dims.exact_quotient(dims.product(meant), dims.product(others)):
        facts.symbols.usually[result[axis]] = usual


def _element_counts(facts: FactTable, reshape: ir.Node) -> list[Dim]:
    """Spellings of the input's size; in `view(a // n, n) + mask`, the one before the view."""
    shape = facts.shape(reshape.inputs[0])
    if shape is None:
        return []
    value = reshape.inputs[0]
    for _ in range(_MAX_ADDED_MASKS):
        if add := nodes.made_by(value, "Add"):
            value = next((each for each in add.inputs if facts.shape(each) == shape), None)
    view = nodes.made_by(value, "Reshape")
    earlier = facts.shape(view.inputs[0]) if view else None
    return [dims.product(each) for each in (earlier, shape) if each is not None]


def _hinted(facts: FactTable, shape: Sequence[Dim], axis: int) -> int | None:
    """The open size in a split into heads, (batch, tokens, heads, head size), from the hint."""
    if facts.hint is None or len(shape) != 4 or axis < 2:
        return None
    other, hidden_size = shape[5 - axis], facts.hint.hidden_size
    if not isinstance(other, int):
        return None
    if axis == 2 and facts.hint.num_heads:
        return facts.hint.num_heads
    return hidden_size // other if hidden_size and hidden_size % other == 0 else None


def _expand(facts: FactTable, node: ir.Node) -> Shape | None:
    return broadcast(facts, [facts.shape(node.inputs[0]), _from_sizes(facts, node.inputs[1])])


def _from_sizes(facts: FactTable, value: ir.Value | None) -> Shape | None:
    sizes = facts.sizes(value)
    return sizes and tuple(facts.symbols.size("size", n) if dims.is_data(n) else n for n in sizes)


def _tile(facts: FactTable, node: ir.Node) -> Shape | None:
    source, repeats = facts.shape(node.inputs[0]), _from_sizes(facts, node.inputs[1])
    if source is None or repeats is None:
        return None
    return tuple(size * times for size, times in zip(source, repeats, strict=True))


def _range(facts: FactTable, node: ir.Node) -> Shape | None:
    bounds = [facts.sizes(value) or size_behind_cast(facts, value) for value in node.inputs]
    match bounds:
        case [(start,), (end,), (1,)] if dims.never_negative(end - start):
            return (end - start,)
    if all(facts.of(value).tensor is not None for value in node.inputs):
        return None
    return (facts.symbols.size("range", *(bounds if all(bounds) else node.inputs)),)


def size_behind_cast(facts: FactTable, value: ir.Value | None) -> Shape | None:
    """A float scalar that is a whole number or a size, as `arange(n, dtype=float)` uses."""
    if (number := facts.scalar(value)) is not None:
        return (int(number),) if number.is_integer() else None
    cast = nodes.made_by(value, "Cast")
    return facts.sizes(cast.inputs[0]) if cast and facts.dtype(value) == ir.DataType.FLOAT else None


def _slice(facts: FactTable, node: ir.Node) -> Shape | None:
    source, spans = facts.shape(node.inputs[0]), slicing.spans(facts, node)
    if source is None or spans is None:
        return None
    return tuple(spans[axis].length if axis in spans else size for axis, size in enumerate(source))


def _concat(facts: FactTable, node: ir.Node) -> Shape | None:
    shapes = [shape for value in node.inputs if (shape := facts.shape(value))]
    if not shapes:
        return None
    axis = nodes.attribute(node, "axis") % len(shapes[0])
    # onnxruntime does not check the shape of an empty part.
    result, *others = map(list, [shape for shape in shapes if 0 not in shape] or shapes[:1])
    for other in others:
        for index, size in enumerate(other):
            merge = result[index] + size if index == axis else None
            result[index] = facts.symbols.same(result[index], size) if merge is None else merge
    if len(shapes) < len(node.inputs) or (0 in result and len(shapes) > 1):
        result[axis] = facts.symbols.size(node.outputs[0], axis)
    result[axis] = facts.symbols.rejoined(result[axis])
    return tuple(result)


def _gather(facts: FactTable, node: ir.Node) -> Shape | None:
    source, indices = (facts.shape(value) for value in node.inputs)
    if not source or indices is None:
        return None
    axis = nodes.attribute(node, "axis", 0) % len(source)
    return source[:axis] + indices + source[axis + 1 :]


def _gather_blocks(facts: FactTable, node: ir.Node) -> Shape | None:
    """Of a table that packs its codes into bytes."""
    table, rows = (facts.shape(value) for value in node.inputs[:2])
    is_packed = facts.dtype(node.inputs[0]) == ir.DataType.UINT8
    if not is_packed or not table or rows is None or nodes.attribute(node, "gather_axis"):
        return None
    return (*rows, *table[1:-1], table[-1] * (8 // nodes.attribute(node, "bits", 4)))


def _matmul_blocks(facts: FactTable, node: ir.Node) -> Shape | None:
    left = facts.shape(node.inputs[0])
    return (*left[:-1], nodes.attribute(node, "N")) if left else None


def _matmul(facts: FactTable, node: ir.Node) -> Shape | None:
    left, right = (facts.shape(value) for value in node.inputs)
    if left is None or right is None or len(left) < 2 or len(right) < 2:
        return None
    facts.symbols.same(left[-1], right[-2])
    return (*(broadcast(facts, [left[:-2], right[:-2]]) or ()), left[-2], right[-1])


def _einsum(facts: FactTable, node: ir.Node) -> Shape | None:
    shapes = [shape for value in node.inputs if (shape := facts.shape(value)) is not None]
    letters = nodes.einsum_labels(node, [len(shape) for shape in shapes])
    if letters is None:
        return None
    sizes = defaultdict(list)
    for word, shape in zip(letters, shapes, strict=False):
        for letter, size in zip(word, shape, strict=False):
            sizes[letter].append(size)
    met = {letter: facts.symbols.broadcast(found) for letter, found in sizes.items()}
    return tuple(facts.symbols.resolve(met[letter]) for letter in letters[-1])


def _transpose(facts: FactTable, node: ir.Node) -> Shape | None:
    source = facts.shape(node.inputs[0])
    return source and tuple(source[axis] for axis in nodes.permutation(node, len(source)))


def _unsqueeze(facts: FactTable, node: ir.Node) -> Shape | None:
    source, axes = facts.shape(node.inputs[0]), dims.static(facts.argument(node, "axes", 1))
    if source is None or axes is None:
        return None
    rank, rest = len(source) + len(axes), iter(source)
    return tuple(1 if axis in axes or axis - rank in axes else next(rest) for axis in range(rank))


def _flatten(facts: FactTable, node: ir.Node) -> Shape | None:
    source, axis = facts.shape(node.inputs[0]), nodes.attribute(node, "axis", 1)
    return None if source is None else (dims.product(source[:axis]), dims.product(source[axis:]))


def _shape(facts: FactTable, node: ir.Node) -> Shape | None:
    source = facts.shape(node.inputs[0])
    return None if source is None else (len(source[shape_window(node)]),)


def shape_window(node: ir.Node) -> slice:
    return slice(nodes.attribute(node, "start"), nodes.attribute(node, "end"))


def _attention(facts: FactTable, node: ir.Node) -> list[Shape | None]:
    query, _, value = (facts.shape(nodes.operand(node, i)) for i in range(3))
    heads = nodes.attribute(node, "num_heads") or nodes.attribute(node, "q_num_heads")
    if not query or not value or len(query) > 4:
        return [None]
    if len(query) == 4:
        return [(*query[:3], value[-1])]
    at = nodes.ATTENTION[nodes.kind(node)]
    key_mask = facts.shape(nodes.operand(node, at.key_mask))
    if key_mask and len(key_mask) == 2 and nodes.operand(node, at.past_key) is None:
        facts.symbols.same(value[-2], key_mask[1])
    kv_heads = nodes.attribute(node, "kv_num_heads", heads)
    head_size = value[-1] if len(value) == 4 else dims.exact_quotient(value[-1], kv_heads)
    shapes: list[Shape | None] = [None if head_size is None else (*query[:2], heads * head_size)]
    for index in (at.past_key, at.past_key + 1):
        if past := facts.shape(nodes.operand(node, index)):
            facts.symbols.same(query[0], past[0])
        shapes.append(past and (*past[:2], past[2] + value[1], past[3]))
    return shapes


def _if(facts: FactTable, node: ir.Node) -> list[Typed]:
    branches = [nodes.attribute(node, name).outputs for name in ("else_branch", "then_branch")]
    if (taken := facts.scalar(node.inputs[0])) is not None:
        branches = [branches[int(taken)]] * 2
    found: list[Typed] = []
    for result, one, other in zip(node.outputs, *branches, strict=True):
        first, second, shape = facts.shape(one), facts.shape(other), None
        if first is not None and second is not None and len(first) == len(second):
            pairs = enumerate(zip(first, second, strict=True))
            shape = tuple(a if a == b else facts.symbols.size(result, i) for i, (a, b) in pairs)
        found.append((facts.dtype(one), shape))
    return found


def _ask_onnx(facts: FactTable, node: ir.Node) -> list[Typed]:
    """ONNX's inference for this node alone; for an operator that it lacks, the annotations."""
    by_name: dict[str, Dim] = {}
    types, data = {}, {}
    for index, value in enumerate(node.inputs):
        fact, shape = facts.of(value), facts.shape(value)
        by_name.update({str(size): size for size in shape or ()})
        spelled = None if shape is None else [n if isinstance(n, int) else str(n) for n in shape]
        types[f"x{index}"] = onnx.helper.make_tensor_type_proto(fact.dtype or 0, spelled)
        if fact.tensor is not None and fact.tensor.size <= 16:
            data[f"x{index}"] = onnx.numpy_helper.from_array(fact.tensor.numpy())
    names = [f"x{index}" if value is not None else "" for index, value in enumerate(node.inputs)]
    outputs = [f"y{index}" for index in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, names, outputs, domain=node.domain)
    inferred = {}
    if not node.domain and not any(nodes.subgraphs(node)):
        proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
        try:
            schema = onnx.defs.get_schema(node.op_type, facts.opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        except Exception:  # It has no one error type; what it cannot tell stays unknown.
            inferred = {}

    def read(name: str, value: ir.Value) -> Typed:
        tensor_type = inferred[name].tensor_type if name in inferred else None
        dtype = ir.DataType(tensor_type.elem_type) if tensor_type is not None else None
        dtype = (
            dtype or value.dtype or (_dtype(facts, node) if nodes.kind(node) in _RULES else None)
        )
        if tensor_type is None or not tensor_type.HasField("shape"):
            return dtype, facts.unverified(value)
        return dtype, tuple(
            dim.dim_value
            if dim.HasField("dim_value")
            else by_name.get(dim.dim_param) or facts.symbols.size(value, axis)
            for axis, dim in enumerate(tensor_type.shape.dim)
        )

    return [read(name, value) for name, value in zip(outputs, node.outputs, strict=True)]


_RULES: dict[str, Callable[[FactTable, ir.Node], Shape | None]] = {
    "Concat": _concat,
    "ConstantOfShape": lambda facts, node: _from_sizes(facts, node.inputs[0]),
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
    "com.microsoft.MatMulNBits": _matmul_blocks,
}
