"""The weights of a traced graph: in a file of their own, and a tied one stored once."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy as shallow_copy
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.external_data_helper import set_external_data

from onnxkiln_workers.pipeline.runtime.graph_files import MIN_EXTERNAL_BYTES


@contextmanager
def weights_apart(path: Path) -> Iterator[set[int]]:
    """Around a trace to `path`. Gives the addresses of the weights that the graph reads.

    Inside the graph, PyTorch would hold four copies of them while it serialises, and Optimum would
    load them three times more.
    """
    data = path.with_suffix(".weights")
    spans: dict[str, tuple[torch.Size, int, int]] = {}
    deduplicate = torch._C._jit_pass_onnx_deduplicate_initializers  # the last step before saving
    infer = torch._C._jit_pass_onnx_graph_shape_type_inference

    fold = torch._C._jit_pass_onnx_eval_peephole  # the first step that merges weights
    reached: set[int] = set()

    def note_weights(graph: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        read = {value.debugName() for value in graph.inputs() if value.uses()}
        reached.update(weight.data_ptr() for name, weight in weights.items() if name in read)
        return fold(graph, weights)

    def infer_shapes(graph: Any, weights: dict[str, torch.Tensor], opset: int) -> None:
        """It copies each weight that it is given, and needs only their shapes, which it has."""
        infer(graph, {name: w for name, w in weights.items() if not _is_external(w)}, opset)

    def write_weights(*args: Any) -> dict[str, torch.Tensor]:
        weights = deduplicate(*args)
        with data.open("wb") as file:
            for name, weight in weights.items():
                if _is_external(weight):
                    spans[name] = weight.shape, file.tell(), weight.nbytes
                    file.write(weight.detach().contiguous().numpy().data)
        return weights | dict.fromkeys(spans, torch.empty(0, dtype=torch.float32))

    with mock.patch.multiple(
        torch._C,
        _jit_pass_onnx_deduplicate_initializers=write_weights,
        _jit_pass_onnx_graph_shape_type_inference=infer_shapes,
        _jit_pass_onnx_eval_peephole=note_weights,
    ):
        yield reached
    proto = onnx.load(path, load_external_data=False)
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in spans):
        tensor.dims[:], offset, length = spans[tensor.name]
        set_external_data(tensor, data.name, offset, length)
        tensor.ClearField("raw_data")
    onnx.save(proto, path)


def _is_external(weight: torch.Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.nbytes >= MIN_EXTERNAL_BYTES


def share_tied_weights(model: ir.Model) -> None:
    """Tracing stores an output head as a transposed copy of its embedding; transpose on load."""
    graph = model.graph
    matrices = [w for w in graph.initializers.values() if len(tensor_of(w).shape) == 2]
    tables = [w for w in matrices if any(node.op_type == "Gather" for node in w.consumers())]
    for copy in matrices:
        table = next((t for t in tables if _is_transpose(copy, t)), None)
        if table is not None and copy not in tables:
            transpose = ir.node("Transpose", [table], {"perm": [1, 0]}, name=f"{copy.name}/tie")
            transpose.outputs[0].name = f"{copy.name}_transposed"
            graph.insert_before(graph[0], transpose)
            copy.replace_all_uses_with(transpose.outputs[0])
            del graph.initializers[str(copy.name)]


def _is_transpose(copy: ir.Value, table: ir.Value) -> bool:
    if tuple(tensor_of(copy).shape) != tuple(tensor_of(table).shape)[::-1]:
        return False
    a, b = values_of(copy), values_of(table).T
    return a.dtype == b.dtype and np.array_equal(a[0], b[0]) and np.array_equal(a, b)


def values_of(weight: ir.Value) -> np.ndarray:
    """Through a copy of the tensor: its own mapping of the file would stay in memory with it."""
    return shallow_copy(tensor_of(weight)).numpy()


def tensor_of(weight: ir.Value) -> ir.TensorProtocol:
    assert weight.const_value is not None
    return weight.const_value
