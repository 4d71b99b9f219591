"""Compute the empty tensors that a branch returns: OpenVINO reads such a constant as a scalar.

A merged decoder's cached branch has one for each cross-attention cache.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.editing.node_builder import NodeBuilder, building


def compute_empty_results(model: ir.Model) -> None:
    with building(model, NodeBuilder) as (_, *branches):
        for builder in branches:
            for result in list(builder.graph.outputs):
                tensor = ir.convenience.get_const_tensor(result)
                if tensor is not None and tensor.size == 0:
                    zero = ir.tensor(np.zeros(1, tensor.dtype.numpy()))
                    shape = builder.ints(*tensor.shape.numpy())
                    (new,) = builder.node("ConstantOfShape", [shape], value=zero)
                    builder.replace(result, new)
