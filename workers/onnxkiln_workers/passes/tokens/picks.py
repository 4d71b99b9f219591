"""Nodes that pick one token of each row by a computed index, as a decoder's classifier does."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing.builder import Builder


@dataclass(frozen=True)
class Pick:
    """`x[rows, tokens]`: a GatherND, or a Gather from the rows laid end to end."""

    node: ir.Node
    indices: ir.Value

    def of(self, builder: Builder, value: ir.Value) -> ir.Value:
        """The same tokens of another tensor, as (rows, 1, ...)."""
        rest = (builder.facts.shape(value) or ())[2:]
        if nodes.kind(self.node) == "Gather":
            value = builder.op("Reshape", value, builder.vector((-1, *rest)))
        picked = builder.op(nodes.kind(self.node), value, self.indices)
        return builder.op("Reshape", picked, builder.vector((-1, 1, *rest)))

    def entries_of(self, builder: Builder, mask: ir.Value) -> ir.Value:
        """The mask at these tokens, also where one row of it serves all."""
        if nodes.kind(self.node) == "Gather":
            mask = builder.op("Reshape", mask, builder.ints(-1))
        within = builder.op(
            "Mod", builder.cast(self.indices, ir.DataType.INT64), builder.op("Shape", mask)
        )
        return builder.op(nodes.kind(self.node), mask, within)


def pick_by(facts: Facts, reader: ir.Node, index: int) -> Pick | None:
    """If the reader takes nothing else from its input `index`, which is (rows, tokens, ...)."""
    shape, kind = facts.shape(reader.inputs[index]) or (), nodes.kind(reader)
    if index != 0 or len(shape) < 2 or dims.static(shape[2:]) is None:
        return None
    if kind == "GatherND" and not nodes.attribute(reader, "batch_dims"):
        indices = nodes.operands(reader)[1]
        return Pick(reader, indices) if facts.shape(indices) == (shape[0], 2) else None
    flat = reader.outputs[0]
    if kind not in nodes.RESHAPES or facts.shape(flat) != (shape[0] * shape[1], *shape[2:]):
        return None
    gather = None if flat.is_graph_output() or len(flat.uses()) != 1 else flat.consumers()[0]
    if gather is None or nodes.kind(gather) != "Gather" or nodes.attribute(gather, "axis", 0):
        return None
    indices = nodes.operands(gather)[1]
    return Pick(gather, indices) if facts.shape(indices) == shape[:1] else None
