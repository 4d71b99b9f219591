"""Build a block's masks and additive terms into one bias."""

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout
from onnxkiln_workers.passes.analysis.layout import Layout, View
from onnxkiln_workers.passes.analysis.table import Fact
from onnxkiln_workers.passes.attention.block import Block, Operand
from onnxkiln_workers.passes.editing.builder import Builder


def lowest(dtype: ir.DataType) -> float:
    return float(np.finfo(dtype.numpy()).min)


def build_bias(builder: Builder, block: Block) -> ir.Value | None:
    """A tensor that broadcasts to (batch, heads, tokens, keys), or None without a mask or bias."""

    def number(value: float) -> ir.Value:
        in_range = value if np.isinf(value) else max(value, lowest(block.dtype))
        return builder.constant(in_range, block.dtype)

    bias = None
    for edit in block.edits:
        if edit.operand is None:
            bias = builder.op("Mul" if edit.kind == "scale" else "Max", bias, number(edit.number))
            continue
        operand = place(builder, edit.operand, block.scores)
        if edit.kind == "add":
            addend = builder.cast(operand, block.dtype)
            addend = addend if edit.number > 0 else builder.op("Neg", addend)
            bias = addend if bias is None else builder.op("Add", bias, addend)
        else:
            choices = [bias or number(0), number(edit.number)]
            bias = builder.op("Where", operand, *choices[:: 1 if edit.kind == "keep" else -1])
    return bias


def place(builder: Builder, operand: Operand, against: Layout) -> ir.Value:
    """The operand in a shape that broadcasts against this layout."""
    if operand.layout is None:
        whole = builder.op("Expand", operand.value, builder.vector(operand.frame))
        builder.facts.record(whole, Fact(builder.facts.dtype(operand.value), operand.frame))
        axes = tuple((run,) for run in layout.leaves(operand.order))
        view = View(builder.reshape(whole, operand.frame, layout.sizes(axes)), axes)
    else:
        view = layout.earliest(builder.facts, View(operand.value, operand.layout))
    present = set(layout.order(view.layout))
    target = tuple(axis if present & set(layout.leaves(axis)) else () for axis in against)
    return builder.spread(view, target)
