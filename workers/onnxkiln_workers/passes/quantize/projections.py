"""Quantized products that read the same activations, as one call.

    before                                after
    MatMul(x, A) + a, MatMul(x, B)        Split(MatMul(x, [A B]) + [a 0])

In a decoding step each call has a fixed cost: it rounds its input, and wakes the other threads.
Every column keeps its codes and scales, so the results stay the same. In fp32, where a step
waits for memory, joining measured no faster.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.quantize.encoding import Encoded
from onnxkiln_workers.passes.quantize.rounding import Rounded
from onnxkiln_workers.passes.quantize.stored import Stored
from onnxkiln_workers.passes.quantize.weights import Weight
from onnxkiln_workers.targets import Target


def groups_of(encoded: Mapping[Weight, Encoded]) -> list[list[Weight]]:
    """Each weight is in one group. Those of a group can share a call."""
    groups: dict[object, list[Weight]] = defaultdict(list)
    for weight, own in encoded.items():
        divisors = None if own.divisors_I is None else own.divisors_I.tobytes()
        is_plain = not weight.lookups and len(weight.products) == len(weight.activations)
        is_plain &= all(nodes.kind(product) == "MatMul" for product in weight.products)
        graphs = frozenset((each.inputs[0], each.graph) for each in weight.products)
        shares = own.format.shares_calls and is_plain
        groups[(graphs, own.format, divisors) if shares else weight].append(weight)
    return list(groups.values())


class Projections:
    def __init__(self, main: NodeBuilder, parts: Mapping[Weight, Encoded], target: Target) -> None:
        self._main, self._parts = main, parts
        weight, first = next(iter(parts.items()))
        is_table = bool(weight.lookups) or first.format.is_rescored
        whole = first if len(parts) == 1 else replace(first, rounded=_joined(parts))
        self.stored = Stored(main, whole, len(weight.matrix_IO), is_table, target)

    def replacements(self, builder: NodeBuilder, node: ir.Node) -> dict[ir.Value, ir.Value]:
        """For the results of this product and of those beside it, with their biases."""
        x, widths = nodes.operands(node)[0], [each.outputs for each in self._parts.values()]
        products = [
            next(
                each for each in weight.products if each.inputs[0] is x and each.graph is node.graph
            )
            for weight in self._parts
        ]
        results, biases = zip(*map(_with_bias, products, widths), strict=True)
        bias = None
        if any(each is not None for each in biases):
            pairs = zip(biases, widths, strict=True)
            vectors = [np.zeros(n, np.float32) if each is None else each for each, n in pairs]
            bias = self._main.constant(np.concatenate(vectors))
        whole = self.stored.times(builder, x, bias)
        if len(widths) == 1:
            return {results[0]: whole}
        cut = builder.node("Split", [whole, builder.ints(*widths)], len(widths), axis=-1)
        return dict(zip(results, cut, strict=True))


def _joined(parts: Mapping[Weight, Encoded]) -> Rounded:
    each = [(p.rounded.codes_IO, p.rounded.scales_BO, p.rounded.zeros_BO) for p in parts.values()]
    return Rounded(*map(np.hstack, zip(*each, strict=True)))


def _with_bias(product: ir.Node, width: int) -> tuple[ir.Value, np.ndarray | None]:
    """The sum, if a stored vector is added to the product and nothing else reads it."""
    result = product.outputs[0]
    add = nodes.only_reader(result) if len(result.uses()) == 1 else None
    if add is not None and nodes.kind(add) == "Add" and add.graph is product.graph:
        for own, other in nodes.either_order(add):
            bias = nodes.stored(other)
            if own is result and bias is not None and bias.shape == (width,):
                return add.outputs[0], bias
    return result, None
