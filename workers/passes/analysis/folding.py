"""Compute a node whose inputs are all known."""

import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator


def compute(
    node: ir.Node, arrays: Sequence[np.ndarray | None], opset: int
) -> list[np.ndarray] | None:
    """The node's outputs, or None if ONNX's reference implementation cannot give them."""
    feed = {f"x{i}": array for i, array in enumerate(arrays) if array is not None}
    inputs = [f"x{i}" if array is not None else "" for i, array in enumerate(arrays)]
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs)
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([proto], "", [*map(untyped, feed)], [*map(untyped, outputs)])
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
    except Exception:  # It raises any type; a node that it cannot compute just stays a node.
        return None
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        return None
    return [np.asarray(result) for result in results]
