"""Run the per-token operators on real tokens only.

    before                                      after
    x (batch, tokens, width)                    x -> Gather(real tokens) -> (1, real, width)
      -> projections -> attention                 -> projections -> Gather(back) -> attention
      -> feed-forward -> ...                      -> Gather(real tokens) -> feed-forward -> ...

A token is skipped only where nothing reads it: attention must mask it, and a sum over tokens must
multiply it by zero. Position 0 is always computed, since pooling reads it even under left padding.
Outputs are zero at the other padded positions, unless the model masks them itself.
"""

from collections import defaultdict
from functools import cached_property

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.dims import Shape
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.editing.builder import Builder, editing
from onnxkiln_workers.passes.options import Outcome, PassOptions
from onnxkiln_workers.passes.tokens import rows
from onnxkiln_workers.passes.tokens.masked import KeyMasking, PaddingMask

ZEROED = "outputs zeroed at padding"


def skip_padding(model: ir.Model, options: PassOptions) -> Outcome:
    outcome = Outcome()
    blocks = [node for node in model.graph if nodes.kind(node) in nodes.ATTENTION]
    if not blocks or model.opset_imports.get("", 0) < opset.OLDEST:
        return outcome
    # A mask of another shape than the tokens' is noticed at run time, and then none is skipped.
    facts = facts_of(model).assuming_equal_dims(by_name=True)
    for mask in model.graph.inputs:
        if not _may_be_a_mask(facts, mask):
            continue
        padding = PaddingMask(facts, mask)
        maskings = {block: masking for block in blocks if (masking := padding.key_masking(block))}
        if not maskings:
            continue
        skippable = _skippable_nodes(padding, maskings)
        if regions := _worth_packing(padding, skippable):
            with editing(facts) as (builder, *_):
                builder.anchor = model.graph[0]
                may_mask_all_keys = any(masking.may_mask_all_keys for masking in maskings.values())
                tokens: dict[ir.Node | None, _Tokens] = {}
                for region in regions:
                    entry = nodes.operands(region[0])[min(skippable[region[0]])]
                    own = _Tokens(builder, _fitted(builder, mask, entry), may_mask_all_keys)
                    tokens |= dict.fromkeys(region, own)
                outcome.changes[ZEROED] = _pack(builder, tokens, skippable)
            outcome.changes["nodes run on real tokens only"] = len(tokens)
            break
    return outcome


def _may_be_a_mask(facts: Facts, mask: ir.Value) -> bool:
    shape, dtype = facts.shape(mask), facts.dtype(mask)
    if not shape or len(shape) != 2 or shape[1] == 1 or dtype is None or dtype.is_string():
        return False
    others = (value for value in facts.model.graph.inputs if value is not mask)
    return any((facts.shape(value) or ())[:2] == shape for value in others)


def _skippable_nodes(
    padding: PaddingMask, maskings: dict[ir.Node, KeyMasking]
) -> dict[ir.Node, dict[int, int]]:
    """The token-wise nodes whose padded tokens nothing reads, with their inputs' token axes."""
    facts = padding.facts
    skippable: dict[ir.Node, dict[int, int]] = {}

    def does_without(reader: ir.Node, index: int) -> bool:
        if reader in maskings and index in (1, 2):
            # A padded query that sees no key reads every value.
            return reader in skippable or not maskings[reader].may_mask_all_keys
        return (
            (reader in skippable and skippable[reader].get(index) == rows.TOKENS)
            or nodes.kind(reader) == "Shape"
            or rows.picked_token(facts, reader, index) == 0
            or padding.ignores(reader, index)
        )

    for node in reversed(facts.model.graph):
        if not all(padding.has_tokens(v) and facts.dtype(v) in nodes.FLOATS for v in node.outputs):
            continue
        uses = (use for value in node.outputs for use in value.uses())
        if not all(does_without(*use) for use in uses) or padding.is_marked_by(node):
            continue
        if axes := rows.token_axes(facts, node):
            skippable[node] = axes
    return skippable


def _worth_packing(
    padding: PaddingMask, skippable: dict[ir.Node, dict[int, int]]
) -> list[list[ir.Node]]:
    """The skippable nodes that can run on packed tokens and are joined to a matrix product.

    Those in one list have the same rows and tokens at every feed, and are in the graph's order.
    """
    facts = padding.facts

    def grid(value: ir.Value | None) -> Shape:
        return (facts.certain.shape(value) or ())[:2]

    def can_pack(node: ir.Node) -> bool:
        rank = facts.rank(node.outputs[0])
        for index, value in enumerate(node.inputs):
            shape = facts.shape(value) or ()
            if index not in skippable[node]:
                if len(shape) == rank and shape[0] != 1:  # it differs from row to row
                    return False
            elif skippable[node][index] != rows.TOKENS or not padding.has_tokens(value):
                return False
        involved = (*node.outputs, *(node.inputs[index] for index in skippable[node]))
        is_plain = all(
            facts.dtype(value) in nodes.FLOATS
            and dims.static((facts.shape(value) or ())[2:]) is not None
            and grid(value) == grid(node.outputs[0]) != ()
            for value in involved
        )
        return is_plain and nodes.kind(node) not in nodes.ATTENTION

    packable = set(filter(can_pack, skippable))
    pending = [node for node in packable if nodes.kind(node) == "MatMul"]
    region = set(pending)
    while pending:
        node = pending.pop()
        joined = {*node.predecessors(), *node.successors()} & packable - region
        region |= joined
        pending += joined
    regions = defaultdict(list)
    for node in filter(region.__contains__, facts.model.graph):
        regions[grid(node.outputs[0])].append(node)
    return list(regions.values())


def _fitted(builder: Builder, mask: ir.Value, like: ir.Value) -> ir.Value:
    """The mask in floats; or, if it has not the rows and tokens of `like`, a 2 for each of them."""
    entries = builder.cast(mask, ir.DataType.FLOAT)
    if builder.certain.shape(mask) == (builder.certain.shape(like) or ())[:2]:
        return entries
    grid = builder.op("Gather", builder.op("Shape", like), builder.ints(0, 1))
    is_equal = builder.op("Equal", builder.op("Shape", mask), grid)
    fits = builder.op("And", *(builder.op("Gather", is_equal, builder.ints(n)) for n in (0, 1)))
    ends = builder.op("Where", fits, grid, builder.ints(1, 1))
    kept = builder.op("Slice", entries, builder.ints(0, 0), ends)
    other = builder.constant(2, ir.DataType.FLOAT)
    return builder.op("Expand", builder.op("Where", fits, kept, other), grid)


class _Tokens:
    """Moves tensors between (batch, tokens, ...) and (1, computed tokens, ...)."""

    def __init__(self, builder: Builder, entries: ir.Value, may_mask_all_keys: bool) -> None:
        self.builder, self._grid = builder, builder.op("Shape", entries)
        real = builder.cast(entries, ir.DataType.BOOL)
        zero, one = (builder.constant(n, ir.DataType.INT64) for n in (0, 1))
        self._one = one
        length = builder.op("Gather", self._grid, one)
        is_first = builder.op("Equal", builder.op("Range", zero, length, one), zero)
        self._delivered = builder.op("Or", real, is_first)
        # A query that sees no key averages all values, padded ones too. Where position 0 may be
        # such a query, its whole row is computed.
        seen = builder.slice(real, 1, 0, 1) if may_mask_all_keys else real
        all_masked = builder.op("Not", self._any_in_row(seen))
        # So is a row with entries other than 0 and 1, of which nothing was shown.
        is_usual = builder.op("Equal", entries, builder.cast(real, ir.DataType.FLOAT))
        whole = builder.op("Or", all_masked, self._any_in_row(builder.op("Not", is_usual)))
        computed = builder.op("Or", self._delivered, whole)
        self._computed = builder.op("Reshape", computed, builder.ints(-1))

    def packed(self, value: ir.Value) -> ir.Value:
        return self._pick(value, self.builder.op("NonZero", self._computed))

    def spread(self, value: ir.Value) -> ir.Value:
        """A skipped token gets a copy of the one before it, which is read by nothing."""
        return self._pick(value, self._places)

    def zeroed(self, value: ir.Value) -> ir.Value:
        builder, facts = self.builder, self.builder.facts
        ones = [1] * (facts.rank(value) - 2)
        delivered = builder.op("Reshape", self._delivered, builder.ints(0, 0, *ones))
        # A product would turn the copy of an infinite logit into NaN.
        return builder.op("Where", delivered, value, builder.constant(0, facts.dtype(value)))

    def _any_in_row(self, flags: ir.Value) -> ir.Value:
        highest = self.builder.reduce_last_axis(
            "ReduceMax", self.builder.cast(flags, ir.DataType.INT32)
        )
        return self.builder.cast(highest, ir.DataType.BOOL)

    @cached_property
    def _places(self) -> ir.Value:
        builder = self.builder
        counts = builder.cast(self._computed, ir.DataType.INT64)
        so_far = builder.op("CumSum", counts, builder.constant(0, ir.DataType.INT64))
        places = builder.op("Sub", so_far, self._one)
        return builder.op("Reshape", places, self._grid)

    def _pick(self, value: ir.Value, indices: ir.Value) -> ir.Value:
        per_token = (self.builder.facts.shape(value) or ())[2:]
        flat = self.builder.op("Reshape", value, self.builder.vector((-1, *per_token)))
        return self.builder.op("Gather", flat, indices)


def _pack(
    builder: Builder,
    tokens: dict[ir.Node | None, _Tokens],
    skippable: dict[ir.Node, dict[int, int]],
) -> int:
    """Rewire the nodes in `tokens`; the number of graph outputs that are now zero at padding."""
    graph = builder.graph
    inexact: dict[ir.Value | None, _Tokens] = {}  # at padded positions
    moved: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node in skippable]:
        builder.anchor, own = node, tokens.get(node)
        if cause := own or next((inexact[v] for v in node.inputs if v in inexact), None):
            inexact |= dict.fromkeys(node.outputs, cause)
        if own is None:
            continue
        for index in skippable[node]:
            value = node.inputs[index]
            if value is not None and tokens.get(value.producer()) is not own:
                node.replace_input_with(index, own.packed(value))
        for value in node.outputs:
            outside = [use for use in value.uses() if tokens.get(use.node) is not own]
            if outside or value.is_graph_output():
                moved[value] = own.spread(value)
            for reader, index in outside:
                reader.replace_input_with(index, moved[value])
                inexact[moved[value]] = own
    outputs = [value for value in graph.outputs if value in inexact]
    for value in outputs:
        builder.replace_output(value, inexact[value].zeroed(moved.get(value, value)))
    return len(outputs)
