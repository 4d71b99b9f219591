"""Take the engine's padding, and return the logits of each row's last token.

The engine pads prompts on the right and puts new tokens after the padding, so its masks have a gap.
A window or ALiBi would count that gap, so the graph closes it:

    fed                  on a shared buffer      with a growing cache
    a b . . | x          a b x . .               . . a b x

The first is how GroupQueryAttention keeps a row. The second is how `generate` pads, which the
parity cases cover. Either way, a prompt may have its padding on either side.
"""

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.engine.decoder import QUANTIZED_PRODUCT, CallFacts
from onnxkiln_workers.passes.quantize.rescoring import rescoring_nodes
from onnxkiln_workers.passes.tokens import rows

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


@dataclass
class Padding:
    facts: CallFacts
    builder: NodeBuilder
    is_shared: bool

    def fit_inputs(self) -> None:
        """Before any other of its nodes is made: those read the inputs as they are fed."""
        decoder, op = self.facts.decoder, self.builder.op
        inputs = filter(None, (decoder.ids, decoder.mask, decoder.positions))
        uses = {value: list(value.uses()) for value in inputs}
        shift = op("ArgMax", self._new, axis=1)
        shift = shift if self.is_shared else op("Add", shift, self._new_count)
        columns = op("Mod", op("Add", shift, self._steps), self._tokens)
        fitted = {decoder.ids: op("GatherElements", decoder.ids, columns, axis=1)}
        if not self.is_shared:
            padding = op("Sub", self._keys, self._counts)
            mask = op("GreaterOrEqual", self._range(self._keys), padding)
            fitted[decoder.mask] = self._cast(mask, ir.DataType.BOOL, decoder.mask.dtype)
        if decoder.positions is not None:
            before = op("Sub", self._counts, self._new_count if self.is_shared else self._tokens)
            positions = op("Max", op("Add", before, self._steps), self.builder.ints(0))
            fitted[decoder.positions] = self._cast(positions, _INT64, decoder.positions.dtype)
            decoder.model.graph.inputs.remove(decoder.positions)
        for value, new in fitted.items():
            for node, index in uses[value]:
                node.replace_input_with(index, new)

    def lengths(self) -> tuple[ir.Value, ir.Value]:
        """As GroupQueryAttention takes them."""
        op, ints = self.builder.op, self.builder.ints
        last_keys = op("Reshape", op("Sub", self._counts, ints(1)), ints(-1))
        return self._cast(last_keys, _INT64, _INT32), self._cast(self._keys, _INT64, _INT32)

    def keep_last_token(self) -> None:
        """The choice is made as early as the graph allows: after the last attention, at best."""
        facts, logits = self.facts, self.facts.decoder.logits
        if logits.shape is not None and logits.shape[rows.TOKENS] == 1:
            for node in [node for node in facts.model.graph if self._takes_last_column(node)]:
                self.builder.replace(node.outputs[0], self._last(nodes.operands(node)[0]))
            return
        region = self._only_for(logits)
        if not region:
            self.builder.replace_output(logits, self._last(logits))
        for node, indices in region.items():
            for index in indices:
                if (value := node.inputs[index]) is not None and value.producer() not in region:
                    node.replace_input_with(index, self._last(value))

    def _takes_last_column(self, node: ir.Node) -> bool:
        facts = self.facts
        return (
            nodes.kind(node) == "Gather"
            and rows.picked_token(facts, node, 0) == -1
            and facts.rank(node.inputs[1]) == 1
            and facts.dtype(node.inputs[0]) in nodes.FLOATS
            and (facts.shape(node.inputs[0]) or ())[:2] == (facts.rows, facts.tokens)
        )

    def _only_for(self, logits: ir.Value) -> dict[ir.Node, list[int]]:
        """The nodes that work token by token for the logits alone, and their inputs with tokens."""
        facts, region = self.facts, dict[ir.Node, list[int]]()
        rescoring = rescoring_nodes(facts.model.graph)
        for node in reversed(facts.model.graph):
            uses = [use for value in node.outputs for use in value.uses()]
            returned = [value for value in node.outputs if value.is_graph_output()]
            if returned != ([] if uses else [logits]):
                continue
            if not all(index in region.get(reader, ()) for reader, index in uses):
                continue
            if node in rescoring:
                region[node] = rescoring[node]
                continue
            is_product = nodes.kind(node) == QUANTIZED_PRODUCT and facts.rank(node.inputs[0]) == 3
            axes = {0: rows.TOKENS} if is_product else rows.token_axes(facts, node) or {}
            leading = {(facts.shape(node.inputs[index]) or ())[:2] for index in axes}
            if {*axes.values()} == {rows.TOKENS} and leading == {(facts.rows, facts.tokens)}:
                region[node] = list(axes)
        return region

    def _last(self, value: ir.Value) -> ir.Value:
        op, ints = self.builder.op, self.builder.ints
        if not self.is_shared:
            return op("Gather", value, ints(-1), axis=rows.TOKENS)
        places = op("Reshape", op("Sub", self._new_count, ints(1)), ints(-1, 1, 1))
        return op("GatherND", value, places, batch_dims=1)

    @cached_property
    def _mask(self) -> ir.Value:
        return self._cast(self.facts.decoder.mask, self.facts.decoder.mask.dtype, _INT64)

    @cached_property
    def _tokens(self) -> ir.Value:
        return self._columns(self.facts.decoder.ids)

    @cached_property
    def _keys(self) -> ir.Value:
        return self._columns(self._mask)

    @cached_property
    def _steps(self) -> ir.Value:
        return self._range(self._tokens)

    @cached_property
    def _new(self) -> ir.Value:
        """The mask of this call's tokens."""
        op, ints = self.builder.op, self.builder.ints
        start = op("Sub", ints(0), self._tokens)
        return op("Slice", self._mask, start, ints(2**62), ints(1))

    @cached_property
    def _counts(self) -> ir.Value:
        """(rows, 1): the real tokens so far."""
        return self.builder.op("ReduceSum", self._mask, self.builder.ints(1))

    @cached_property
    def _new_count(self) -> ir.Value:
        return self.builder.op("ReduceSum", self._new, self.builder.ints(1))

    def _columns(self, value: ir.Value) -> ir.Value:
        builder = self.builder
        return builder.op("Gather", builder.op("Shape", value), builder.constant(1, _INT64))

    def _range(self, end: ir.Value) -> ir.Value:
        start, step = (self.builder.constant(number, _INT64) for number in (0, 1))
        return self.builder.op("Range", start, end, step)

    def _cast(self, value: ir.Value, own: ir.DataType | None, to: ir.DataType | None) -> ir.Value:
        return value if own == to else self.builder.op("Cast", value, to=int(to or _INT64))
