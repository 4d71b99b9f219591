"""Remove what the exporter left behind, so that equal things are one value.

    before                                   after
    Shape(hidden_7) -> Gather -> Concat      Reshape(q, [0, 0, 12, 64])
      -> Reshape(q, .)
    Slice(mask, 0:keys) in every layer       mask

Constants are folded, sizes are read once from the inputs, operators that change nothing go, and
equal nodes and equal weights are merged. Each step follows from `Facts`, so it holds at every
input size.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes, slicing
from onnxkiln_workers.passes.analysis.elements import Elements
from onnxkiln_workers.passes.analysis.facts import MAX_FOLDED_ELEMENTS, Facts, facts_of
from onnxkiln_workers.passes.editing.builder import Builder, constant_target, editing
from onnxkiln_workers.passes.editing.prune import discard, prune
from onnxkiln_workers.passes.editing.shared_names import helps_to_hide
from onnxkiln_workers.passes.options import Outcome, PassOptions


def clean_up(model: ir.Model, options: PassOptions) -> Outcome:
    changes = Counter({"dead nodes removed": prune(model.graph)})
    facts = facts_of(model)
    with editing(facts) as builders:
        for builder in builders:
            changes["equal weights merged"] += _merge_weights(builder)
            seen: dict[Hashable, ir.Node] = {}
            for node in builder.find():
                if helps_to_hide(node):
                    continue
                if change := _simplify(builder, node) or _merge(builder, node, seen):
                    changes[change] += 1
            _merge_weights(builder)
    if options.target.has_slow_skip_norm:
        changes["residual Adds written as Sum"] += _keep_from_skip_norm(facts)
    changes["constant branches inlined"] += _inline_decided_branches(facts)
    return Outcome(changes)


def _simplify(builder: Builder, node: ir.Node) -> str | None:
    facts, result = builder.facts, node.outputs[0]
    if (source := _unchanged_operand(facts, node)) is not None:
        can_rename = source.producer() and source.graph is node.graph
        if not result.is_graph_output() or (can_rename and not source.is_graph_output()):
            builder.replace(result, source)
            return "no-op nodes removed"
    if nodes.kind(node) == "Reshape" and facts.of(node.inputs[1]).tensor is None:
        before, after = facts.shape(node.inputs[0]), facts.shape(result)
        # A new -1 would be ambiguous for an empty tensor, such as the first cache.
        target = before and after and constant_target(before, after)
        if target and -1 not in target:
            node.replace_input_with(1, builder.vector(target))
            node.attributes.pop("allowzero", None)
            return "Reshape targets made constant"
    if _is_tiled_mask(facts, node):
        builder.replace(result, builder.op("Expand", *node.inputs))
        return "Tiles written as Expand"
    if any(value.is_graph_output() for value in node.outputs):
        return None
    tensors = [facts.of(value).tensor for value in node.outputs]
    if all(tensor is not None for tensor in tensors):
        for value, tensor in zip(node.outputs, tensors, strict=True):
            assert tensor is not None
            is_small = tensor.size <= MAX_FOLDED_ELEMENTS and tensor.dtype != ir.DataType.STRING
            builder.replace(
                value, builder.constant(tensor.numpy()) if is_small else builder.weight(tensor)
            )
        return "constants folded"
    is_inner_shape = nodes.kind(node) == "Shape" and nodes.operands(node)[0].producer()
    # PyTorch writes an Expand's target as Where(Equal(sizes, -1), 1, sizes).
    if is_inner_shape or (nodes.kind(node) == "Where" and facts.dtype(result) == ir.DataType.INT64):
        sizes = facts.sizes(result)
        if sizes and facts.shape(result) == (len(sizes),) and builder.reads_from_inputs(sizes):
            builder.replace(result, builder.vector(sizes))
            return "sizes read from the inputs"
    return None


def _is_tiled_mask(facts: Facts, node: ir.Node) -> bool:
    """Along axes of 1 alone. A broadcast can then do the work, and CUDA tiles no booleans."""
    if nodes.kind(node) != "Tile" or facts.dtype(node.inputs[0]) != ir.DataType.BOOL:
        return False
    shape, repeats = facts.shape(node.inputs[0]), facts.sizes(node.inputs[1])
    return bool(shape and repeats) and all(
        1 in axis for axis in zip(shape or (), repeats or (), strict=False)
    )


def _unchanged_operand(facts: Facts, node: ir.Node) -> ir.Value | None:
    """The operand that the node hands on as it is. Expand is left to its own pass."""
    kind, source = nodes.kind(node), nodes.operand(node, 0)
    if facts.passes_through(node) and not any(value.uses() for value in node.outputs[1:]):
        return source
    shape = facts.shape(node.outputs[0])
    if shape is None:
        return None
    if kind in ("Mul", "Div"):
        for kept, factor in nodes.either_order(node):
            if facts.scalar(factor) == 1 and facts.shape(kept) == shape:
                return kept
    if kind == "ScatterND" and Elements(facts).overwrites_all(node):
        return node.inputs[2]
    if shape != facts.shape(source):
        return None
    if kind == "Slice":
        spans = slicing.spans(facts, node)
        return source if spans and all(span.step == 1 for span in spans.values()) else None
    if kind == "Transpose":
        return source if nodes.permutation(node, len(shape)) == tuple(range(len(shape))) else None
    return source if kind in nodes.RESHAPES else None


def _merge(builder: Builder, node: ir.Node, seen: dict[Hashable, ir.Node]) -> str | None:
    """Replace the node by an earlier one with the same inputs, or with the same sizes in it."""
    # An operator from another domain may have state.
    if node.domain or node.op_type in nodes.RANDOM or any(nodes.subgraphs(node)):
        return None
    if any(not value.name for value in node.outputs):
        return None
    fact = builder.facts.of(node.outputs[0])
    key: Hashable = nodes.signature(node), tuple(node.inputs)
    if fact.sizes is not None and len(node.outputs) == 1 and dims.static(fact.sizes) is None:
        key = fact.dtype, fact.shape, fact.sizes
    first = seen.setdefault(key, node)
    if first is node or any(value.is_graph_output() for value in node.outputs):
        return None
    for value, earlier in zip(node.outputs, first.outputs, strict=True):
        builder.replace(value, earlier)
    return "equal nodes merged"


def _merge_weights(builder: Builder) -> int:
    """Compare a few elements first, so that only likely twins are read whole."""
    alike = defaultdict(list)
    for value in builder.graph.initializers.values():
        tensor = value.const_value
        if tensor is None or value.is_graph_input() or value.is_graph_output() or not value.uses():
            continue
        if tensor.dtype != ir.DataType.STRING:
            alike[tensor.dtype, tuple(tensor.shape), tensor.numpy().flat[:16].tobytes()].append(
                (value, tensor)
            )
    merged = 0
    for group in (group for group in alike.values() if len(group) > 1):
        by_digest: dict[bytes, ir.Value] = {}
        for value, tensor in group:
            first = by_digest.setdefault(hashlib.sha256(tensor.tobytes()).digest(), value)
            builder.replace(value, first)
            merged += first is not value
    return merged


def _keep_from_skip_norm(facts: Facts) -> int:
    """Write `Add` before a layer norm as `Sum`, which computes the same.

    Once both operands visibly have one 3-D shape, as they do in a clean graph, a default session
    turns the pair into SkipLayerNormalization. It cannot see how many tokens are packed, so those
    keep their `Add`, which runs on all threads.
    """
    renamed, packs = 0, nodes.holds(facts.model, "NonZero")
    for node in facts.model.graph.all_nodes():
        if nodes.kind(node) != "Add" or facts.dtype(node.outputs[0]) != ir.DataType.FLOAT:
            continue
        kinds = {nodes.kind(reader) for reader in node.outputs[0].consumers()}
        first, second = (facts.shape(value) or () for value in node.inputs)
        # Before opset 17 a layer norm is spelled out, and the session fuses that first.
        is_normed = kinds in ({"LayerNormalization"}, {"ReduceMean", "Sub"})
        if is_normed and len(first) == len(second) == 3 and (1 in first) == (1 in second):
            if packs and first[0] == 1 and dims.symbols(first[1]) - facts.symbols.of_inputs.keys():
                continue
            node.op_type = "Sum"
            renamed += 1
    return renamed


def _inline_decided_branches(facts: Facts) -> int:
    """PyTorch exports `squeeze` and the like as an If on a size that is in fact constant."""
    inlined = 0
    decided = [
        node
        for node in facts.model.graph.all_nodes()
        if nodes.kind(node) == "If" and facts.scalar(node.inputs[0]) is not None
    ]
    if not decided:
        return 0
    with editing(facts) as builders:
        for builder in reversed(builders):
            for node in (node for node in builder.find("If") if node in decided):
                taken = "then_branch" if facts.scalar(node.inputs[0]) else "else_branch"
                results = builder.adopt(nodes.attribute(node, taken))
                for old, new in zip(node.outputs, results, strict=True):
                    builder.replace(old, new)
                discard(node)
                inlined += 1
    return inlined
