"""Compute a node whose inputs are all known, with the kernel that would run it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import helper

_IR_VERSION = 10


def compute(
    node: ir.Node, arrays: Sequence[np.ndarray | None], opset: int
) -> list[np.ndarray] | None:
    """The node's outputs, or None if onnxruntime cannot give them."""
    feed = {f"x{i}": array for i, array in enumerate(arrays) if array is not None}
    names = [f"x{i}" if array is not None else "" for i, array in enumerate(arrays)]
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    proto = helper.make_node(node.op_type, names, outputs)
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    inputs = [
        helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    model = helper.make_model(
        helper.make_graph(
            [proto], "one", inputs, [*map(helper.make_empty_tensor_value_info, outputs)]
        ),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=_IR_VERSION,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        results = session.run(None, feed)
    except Exception:  # Its errors share no other base; a node that it cannot compute stays.
        return None
    return results if all(isinstance(result, np.ndarray) for result in results) else None
