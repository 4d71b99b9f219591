"""Queries, keys and values from one product.

    before                                            after
    MatMul(x, Wq), MatMul(x, Wk), MatMul(x, Wv)       MatMul(x, Concat(Wq, Wk, Wv))

Each column is computed as before, also from quantized weights: those have codes and scales for
each column. Where the three are already cut from one tensor, that tensor is taken.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.elements import Elements, Leaf
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.engine.decoder import QUANTIZED_PRODUCT

# Of the weights' axes, the one that holds the product's columns.
_COLUMNS = {"MatMul": 1, QUANTIZED_PRODUCT: 0}


def packed(facts: Facts, builder: NodeBuilder, parts: Sequence[ir.Value]) -> ir.Value | None:
    """The parts, joined along their last axis, if that takes no copy at run time."""
    if (whole := _cut_from(facts, parts)) is not None:
        return whole
    if any(len(part.uses()) > 1 for part in parts):
        return None
    sums = [node for part in parts if (node := nodes.made_by(part, "Add"))]
    if len(sums) < len(parts):
        return _one_product(facts, builder, parts)
    orders = [sorted(nodes.operands(node), key=facts.rank) for node in sums]
    biases, products = zip(*orders, strict=True)
    widths = [(facts.shape(part) or ())[-1:] for part in parts]
    if list(map(facts.shape, biases)) != widths or not _are_stored(facts, biases):
        return None
    product = packed(facts, builder, products)
    return product and builder.op("Add", product, _joined(facts, builder, biases, 0))


def _cut_from(facts: Facts, parts: Sequence[ir.Value]) -> ir.Value | None:
    if (cut := nodes.made_by(parts[0], "Split", "Slice")) is None:
        return None
    whole = nodes.operands(cut)[0]
    elements, shape = Elements(facts, stop={whole}), facts.shape(whole) or ()
    place = tuple(elements.index(str(axis), size) for axis, size in enumerate(shape[:-1]))
    start: dims.Dim = 0
    for number, part in enumerate(parts):
        *leading, width = facts.shape(part) or (0,)
        column = elements.index(f"column {number}", width)
        if tuple(leading) != shape[:-1]:
            return None
        if elements.at(part, (*place, column)) != Leaf(whole, (*place, start + column)):
            return None
        start += width
    return whole if start == shape[-1] else None


def _one_product(facts: Facts, builder: NodeBuilder, parts: Sequence[ir.Value]) -> ir.Value | None:
    products = [node for part in parts if (node := nodes.made_by(part, *_COLUMNS))]
    if len(products) < len(parts) or len(set(map(_but_for_columns, products))) > 1:
        return None
    first, axis = products[0], _COLUMNS[nodes.kind(products[0])]
    groups = list(zip(*(nodes.operands(node)[1:] for node in products), strict=True))
    if not all(_are_stored(facts, group) and facts.rank(group[0]) > 1 for group in groups):
        return None
    attributes = {name: each.value for name, each in first.attributes.items()}
    if "N" in attributes:
        attributes["N"] = sum(nodes.attribute(node, "N") for node in products)
    weights = (_joined(facts, builder, group, axis) for group in groups)
    return builder.op(nodes.kind(first), first.inputs[0], *weights, **attributes)


def _but_for_columns(product: ir.Node) -> object:
    settings = sorted((name, a.value) for name, a in product.attributes.items() if name != "N")
    forms = (each and (each.dtype, len(each.shape or ())) for each in product.inputs[1:])
    return nodes.kind(product), product.inputs[0], *settings, *forms


def _are_stored(facts: Facts, values: Sequence[ir.Value]) -> bool:
    return all(facts.of(value).tensor is not None for value in values)


def _joined(facts: Facts, builder: NodeBuilder, values: Sequence[ir.Value], axis: int) -> ir.Value:
    """Computed as it is saved, so that the weights are never all in memory twice."""
    tensors = [tensor for value in values if (tensor := facts.of(value).tensor) is not None]
    shape = list(tensors[0].shape.numpy())
    shape[axis] = sum(tensor.shape.numpy()[axis] for tensor in tensors)

    def join() -> ir.Tensor:
        return ir.Tensor(np.concatenate([tensor.numpy() for tensor in tensors], axis))

    return builder.weight(ir.LazyTensor(join, tensors[0].dtype, ir.Shape(shape)))
