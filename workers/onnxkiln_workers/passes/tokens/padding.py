"""Run the per-token operators on real tokens only.

    before                                      after
    x (batch, tokens, width)                    x -> Gather(real tokens) -> (1, real, width)
      -> projections -> attention                 -> projections -> Gather(back) -> attention
      -> feed-forward -> ...                      -> Gather(real tokens) -> feed-forward -> ...

A token is skipped only where nothing reads it: attention must mask it, and a sum over tokens must
multiply it by zero. Position 0 is always computed, since pooling reads it even under left padding.
Outputs are zero at the other padded positions, unless the model masks them itself. Where the target
wants it, attention takes packed tokens too; see `by_row`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.passes.options import Outcome, PassOptions
from onnxkiln_workers.passes.tokens import by_row, rows
from onnxkiln_workers.passes.tokens.masked import PaddingMask
from onnxkiln_workers.passes.tokens.packing import PackedTokens, mask_entries
from onnxkiln_workers.passes.tokens.skippable import Skippable
from onnxkiln_workers.passes.tokens.tokens_first import put_tokens_first

ZEROED = "outputs zeroed at padding"
BY_ROW = "attention blocks run on real tokens only"


def skip_padding(model: ir.Model, options: PassOptions) -> Outcome:
    changes = Counter[str]()
    if model.opset_imports.get("", 0) < opset.OLDEST:
        return Outcome()
    for mask in model.graph.inputs:
        if (skippable := _skippable_by(model, mask)) is None:
            continue
        if moved := put_tokens_first(skippable.padding, skippable.maskings):
            changes["nodes rewritten to keep tokens first"] += moved
            skippable = _skippable_by(model, mask)
        if skippable and (regions := _worth_packing(skippable, options.target.attends_by_row)):
            with editing(skippable.padding.facts) as (builder, *_):
                changes += _pack(builder, skippable, regions)
            break
    return Outcome(changes)


def _skippable_by(model: ir.Model, mask: ir.Value) -> Skippable | None:
    """None unless this input is a mask that hides an attention's keys."""
    blocks = [node for node in model.graph if nodes.kind(node) in nodes.ATTENTION]
    if not any(map(rows.is_stateless, blocks)) or len(mask.shape or ()) != 2:
        return None
    # A mask of another shape than the tokens' is noticed at run time, and then none is skipped.
    facts = facts_of(model).assuming_equal_dims(by_name=True)
    if not _may_be_a_mask(facts, mask):
        return None
    padding = PaddingMask(facts, mask)
    maskings = {block: masking for block in blocks if (masking := padding.key_masking(block))}
    return Skippable(padding, maskings) if maskings else None


def _may_be_a_mask(facts: Facts, mask: ir.Value) -> bool:
    shape, dtype = facts.shape(mask), facts.dtype(mask)
    if not shape or len(shape) != 2 or shape[1] == 1 or dtype is None or dtype.is_string():
        return False
    others = (value for value in facts.model.graph.inputs if value is not mask)
    return any((facts.shape(value) or ())[:2] == shape for value in others)


def _worth_packing(skippable: Skippable, attends_by_row: bool) -> list[list[ir.Node]]:
    """The skippable nodes that can run on packed tokens and are joined to a matrix product.

    Those in one list have the same rows and tokens at every feed, and are in the graph's order.
    """
    facts = skippable.padding.facts
    attends_by_row &= facts.opset >= by_row.OLDEST_OPSET

    def can_pack(node: ir.Node) -> bool:
        inputs = [node.inputs[index] for index in _token_inputs(skippable, node)]
        if node in skippable.maskings:
            is_plain = facts.dtype(inputs[0]) == ir.DataType.FLOAT
            is_plain &= all(facts.rank(value) == 3 for value in inputs)
            return attends_by_row and is_plain and rows.are_alike(facts, [*inputs, node.outputs[0]])
        if not node.op_type.endswith("RotaryEmbedding") and any(
            facts.dtype(value) not in nodes.FLOATS for value in inputs
        ):
            return False
        return rows.can_run_on_any_tokens(facts, node, skippable.axes[node])

    packable = set(filter(can_pack, skippable.axes))
    pending = [node for node in packable if nodes.kind(node) == "MatMul"]
    region = set(pending)
    while pending:
        node = pending.pop()
        joined = {*node.predecessors(), *node.successors()} & packable - region
        region |= joined
        pending += joined
    regions = defaultdict(list)
    for node in filter(region.__contains__, facts.model.graph):
        regions[rows.grid(facts, node.outputs[0])].append(node)
    return list(regions.values())


def _token_inputs(skippable: Skippable, node: ir.Node) -> Collection[int]:
    return range(3) if node in skippable.maskings else skippable.axes[node]


def _pack(builder: Builder, skippable: Skippable, regions: list[list[ir.Node]]) -> Counter[str]:
    graph, changes = builder.graph, Counter[str]()
    builder.anchor = graph[0]
    may_mask_all_keys = any(masking.may_mask_all_keys for masking in skippable.maskings.values())
    tokens: dict[ir.Node | None, PackedTokens] = {}
    for region in regions:
        entry = nodes.operands(region[0])[min(skippable.axes[region[0]])]
        entries = mask_entries(builder, skippable.padding.mask, entry, skippable.picks)
        tokens |= dict.fromkeys(region, PackedTokens(builder, entries, may_mask_all_keys))
    changes["nodes run on real tokens only"] = len(tokens)

    inexact: dict[ir.Value | None, PackedTokens] = {}  # at padded positions
    for node in [node for node in graph if node in skippable.axes or node in skippable.carriers]:
        builder.anchor, own = node, tokens.get(node)
        if cause := own or next((inexact[v] for v in node.inputs if v in inexact), None):
            inexact |= dict.fromkeys(node.outputs, cause)
        if own is None:
            continue
        if nodes.kind(node) == "Sum" and len(node.inputs) == 2:
            node.op_type = "Add"  # Clean-up's guard against SkipLayerNormalization is needless now.
        for index in _token_inputs(skippable, node):
            value = node.inputs[index]
            if value is not None and tokens.get(value.producer()) is not own:
                node.replace_input_with(index, own.packed(value))
        for value in node.outputs:
            for reader, index in list(value.uses()):
                if tokens.get(reader) is not own or index not in _token_inputs(skippable, reader):
                    reader.replace_input_with(index, spread := own.spread(value))
                    inexact[spread] = own
    for value in [value for value in graph.outputs if value in inexact]:
        own = inexact[value]
        zeroed = own.spread_with_zeros if tokens.get(value.producer()) else own.zeroed
        builder.replace_output(value, zeroed(value))
        changes[ZEROED] += 1
    for block in (block for block in skippable.maskings if block in tokens):
        builder.anchor, only_pads = block, skippable.maskings[block].only_pads
        builder.replace(block.outputs[0], by_row.attend(tokens[block], block, only_pads))
        changes[BY_ROW] += 1
    return changes
