"""Move tensors between (batch, tokens, ...) and (1, computed tokens, ...)."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.editing.builder import Builder
from onnxkiln_workers.passes.tokens.picks import Pick

# An entry of a mask that is neither 0 nor 1. Nothing was shown of those, so its row is computed.
_UNUSUAL = 2


def mask_entries(
    builder: Builder, mask: ir.Value, like: ir.Value, picks: Iterable[Pick]
) -> ir.Value:
    """The mask in floats, for the rows and tokens of `like`.

    It is unusual throughout if it has another shape, or if one of the picked tokens is padding.
    """
    entries = builder.cast(mask, ir.DataType.FLOAT)
    unusual, one = (builder.constant(n, ir.DataType.FLOAT) for n in (_UNUSUAL, 1))
    if builder.certain.shape(mask) != (builder.certain.shape(like) or ())[:2]:
        grid = builder.op("Gather", builder.op("Shape", like), builder.ints(0, 1))
        is_equal = builder.op("Equal", builder.op("Shape", mask), grid)
        fits = builder.op("And", *(builder.op("Gather", is_equal, builder.ints(n)) for n in (0, 1)))
        ends = builder.op("Where", fits, grid, builder.ints(1, 1))
        kept = builder.op("Slice", entries, builder.ints(0, 0), ends)
        entries = builder.op("Expand", builder.op("Where", fits, kept, unusual), grid)
    for pick in picks:
        are_real = is_zero(builder, builder.op("Sub", pick.entries_of(builder, entries), one))
        entries = builder.op("Where", are_real, entries, unusual)
    return entries


def is_zero(builder: Builder, value: ir.Value) -> ir.Value:
    """Whether every element is. Releases differ in what ReduceMax makes of no elements."""
    count = builder.op("Size", builder.op("NonZero", value))
    return builder.op("Equal", count, builder.constant(0, ir.DataType.INT64))


def name_packed_sizes(model: ir.Model) -> None:
    """Declare how many tokens are computed, by a name.

    A session fuses an Add and a layer norm only where it sees that both summands have one shape.
    """
    for node in model.graph:
        flat = nodes.made_by(node.inputs[0], "Reshape") if nodes.kind(node) == "NonZero" else None
        target = nodes.operand(flat, 1) if flat else None
        if target is not None and target.shape == [1] and not node.outputs[0].is_graph_output():
            found = node.outputs[0]
            found.dtype, found.shape = ir.DataType.INT64, ir.Shape([1, f"{found.name}_tokens"])


class PackedTokens:
    def __init__(self, builder: Builder, entries: ir.Value, may_mask_all_keys: bool) -> None:
        self.builder, self.entries, self.grid = builder, entries, builder.op("Shape", entries)
        real = builder.cast(entries, ir.DataType.BOOL)
        zero, self._one = (builder.constant(n, ir.DataType.INT64) for n in (0, 1))
        self.length = builder.op("Gather", self.grid, self._one)
        self.positions = builder.op("Range", zero, self.length, self._one)
        self._delivered = builder.op("Or", real, builder.op("Equal", self.positions, zero))
        # A query that sees no key averages all values, padded ones too. Where position 0 may be
        # such a query, its whole row is computed.
        seen = builder.slice(real, 1, 0, 1) if may_mask_all_keys else real
        all_masked = builder.op("Not", self._any_in_row(seen))
        is_usual = builder.op("Equal", entries, builder.cast(real, ir.DataType.FLOAT))
        whole = builder.op("Or", all_masked, self._any_in_row(builder.op("Not", is_usual)))
        computed = builder.op("Or", self._delivered, whole)
        self._computed = builder.op("Reshape", computed, builder.ints(-1))
        self.indices = builder.op("NonZero", self._computed)

    @cached_property
    def places(self) -> ir.Value:
        """Where each token lies among the computed ones; a skipped one, the one before it."""
        builder = self.builder
        counts = builder.cast(self._computed, ir.DataType.INT64)
        so_far = builder.op("CumSum", counts, builder.constant(0, ir.DataType.INT64))
        return builder.op("Reshape", builder.op("Sub", so_far, self._one), self.grid)

    def packed(self, value: ir.Value) -> ir.Value:
        return self.builder.op("Gather", self._flat(value), self.indices)

    def spread(self, packed: ir.Value) -> ir.Value:
        """A skipped token gets a copy of the one before it, which is read by nothing."""
        return self.builder.op("Gather", self._flat(packed), self.places)

    def spread_with_zeros(self, packed: ir.Value) -> ir.Value:
        """`zeroed(spread(packed))`, without the Where, which takes five times a Gather's time."""
        builder = self.builder
        zeros = np.zeros((1, *self.per_token(packed)))
        last = builder.constant(zeros, builder.facts.dtype(packed))
        beyond = builder.constant(-1, ir.DataType.INT64)
        places = builder.op("Where", self._delivered, self.places, beyond)
        return builder.op("Gather", builder.op("Concat", self._flat(packed), last, axis=0), places)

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

    def per_token(self, value: ir.Value) -> tuple[int, ...]:
        return dims.static((self.builder.facts.shape(value) or ())[2:]) or ()

    def _flat(self, value: ir.Value) -> ir.Value:
        return self.builder.op("Reshape", value, self.builder.ints(-1, *self.per_token(value)))
