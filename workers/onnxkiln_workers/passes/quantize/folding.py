"""Have the node before a product divide by SmoothQuant's divisors, which saves a Mul.

    before                               after
    Norm(x, g, b) / s                    Norm(x, g / s, b / s)
    Relu(MatMul(x, W)) / s               Relu(MatMul(x, W / s))
    gate * MatMul(x, W) / s              gate * MatMul(x, W / s)

Nothing else may read the value that changes. So a norm whose result is also the residual stays.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.quantize.encoding import Encoded
from onnxkiln_workers.passes.quantize.weights import Weight

_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def fold_divisors(main: NodeBuilder, encoded: Mapping[Weight, Encoded]) -> dict[Weight, Encoded]:
    """Changes the norms in the graph. The weights' codes as they must then be read."""
    result, siblings = dict(encoded), defaultdict(list)
    owners = {product: weight for weight in encoded for product in weight.products}
    for weight, own in encoded.items():
        if not weight.lookups and own.divisors_I is not None:
            siblings[weight.activations, own.divisors_I.tobytes()].append(weight)
    for (values, _), group in siblings.items():
        divisors = np.asarray(encoded[group[0]].divisors_I)
        products = {product for weight in group for product in weight.products}
        if not all(_feeds_only(value, products) for value in values):
            continue
        norms = [norm for value in values if (norm := _norm_before(value, divisors))]
        earlier = {_product_before(value, owners, len(divisors)) for value in values}
        source = next((owners[node] for node in earlier if node), None)
        if len(norms) == len(values):
            for norm in norms:
                _divide_parameters(main, norm, divisors)
        elif source and earlier == set(source.products) and not encoded[source].format.is_rescored:
            rounded = result[source].rounded
            rounded = replace(rounded, scales_BO=rounded.scales_BO / divisors)
            result[source] = replace(result[source], rounded=rounded)
        else:
            continue
        result |= {weight: replace(result[weight], divisors_I=None) for weight in group}
    return result


def _feeds_only(value: ir.Value, products: set[ir.Node]) -> bool:
    uses = (use for use in value.uses() if nodes.kind(use.node) != "Shape")
    return not value.is_graph_output() and all(n in products and not at for n, at in uses)


def _norm_before(value: ir.Value, divisors: np.ndarray) -> ir.Node | None:
    norm = nodes.made_by(value, *_NORMS)
    if norm is None or value is not norm.outputs[0]:
        return None
    vectors = [nodes.stored(each) for each in nodes.operands(norm)[1:]]
    return norm if all(v is not None and v.shape == divisors.shape for v in vectors) else None


def _divide_parameters(main: NodeBuilder, norm: ir.Node, divisors: np.ndarray) -> None:
    for index, value in enumerate(norm.inputs[1:], 1):
        if (vector := nodes.stored(value)) is not None:
            norm.replace_input_with(index, main.constant(vector / divisors))


def _product_before(
    value: ir.Value, owners: Mapping[ir.Node, Weight], width: int
) -> ir.Node | None:
    """A quantized product without a bias, to each of whose outputs the value is proportional."""
    if (node := nodes.made_by(value, "MatMul", "Mul", "Relu")) is None:
        return None
    if node in owners:
        return (
            node if not owners[node].lookups and owners[node].matrix_IO.shape[1] == width else None
        )
    own = () if nodes.kind(node) == "MatMul" else nodes.operands(node)
    alone = (each for each in own if len(each.uses()) == 1 and not each.is_graph_output())
    return next(filter(None, (_product_before(each, owners, width) for each in alone)), None)
