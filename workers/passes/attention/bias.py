"""Build a block's masks and additive terms into one bias."""

import numpy as np
import onnx_ir as ir

from workers.passes.analysis import layout
from workers.passes.analysis.layout import View
from workers.passes.attention.block import Block, Operand
from workers.passes.editing.builder import Builder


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
        operand = _place(builder, block, edit.operand)
        if edit.kind == "add":
            addend = builder.cast(operand, block.dtype)
            addend = addend if edit.number > 0 else builder.op("Neg", addend)
            bias = addend if bias is None else builder.op("Add", bias, addend)
        else:
            choices = [bias or number(0), number(edit.number)]
            bias = builder.op("Where", operand, *choices[:: 1 if edit.kind == "keep" else -1])
    return bias


def _place(builder: Builder, block: Block, operand: Operand) -> ir.Value:
    if operand.layout is None:
        whole = builder.op("Expand", operand.value, builder.vector(operand.frame))
        axes = tuple((run,) for run in layout.leaves(operand.order))
        view = View(builder.reshape(whole, operand.frame, layout.sizes(axes)), axes)
    else:
        view = layout.earliest(builder.facts, View(operand.value, operand.layout))
    present = set(layout.order(view.layout))
    target = tuple(axis if present & set(layout.leaves(axis)) else () for axis in block.scores)
    return builder.spread(view, target)
