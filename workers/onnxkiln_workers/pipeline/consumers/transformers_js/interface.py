"""Make a graph take what transformers.js gives it. No computation changes.

- The library sees no input that has an initializer, and would drop a pair's token types or a
  clip's mask without a word. Those that it gives become required.
- Its masks are int64.
- It gives an encoder no positions, and some decoders positions from 1 or on three axes. So the
  graph counts them itself.
- It guesses the shape of the first, empty cache, and each version guesses otherwise. So a cache may
  have any sizes, and is reshaped on entry.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.exporters.bundle.manifest import Graph, Input
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model

# Version 4 sizes a free axis of this name by the batch, and any other as 0.
_BATCH = "batch_size"
# Version 3.8 folds their caches' heads into the batch.
_FOLDED = ("bloom", "falcon")
# The library calls their recurrent state `ssm`.
_STATE_SPACE = ("falcon_h1", "granitemoehybrid", "nemotron_h")


def adapt(graph: ir.Graph, described: Graph, model: Model) -> Graph:
    """Returns the description of what `graph` has become."""
    values = {value.name: value for value in (*graph.outputs, *graph.inputs)}
    given, inputs = model.fed_to(described), []
    is_merged = "use_cache_branch" in values  # Its first step does not read the cache.
    for each in described.inputs:
        value = values[each.name]
        if each.name not in given:
            if not each.has_default:
                mask = values["attention_mask"] if described.logits else None
                _count_positions(graph, value, values["input_ids"], mask)
            continue
        if each.has_default:
            del graph.initializers[each.name]
            value.const_value = None
        if each.meaning == "mask" and value.dtype != ir.DataType.INT64:
            _take_int64(graph, value)
        elif each.meaning == "state":
            each = _name_state(each, value, values[each.fed_by], model)
        elif each.holds_keys and len(each.dims) == 4 and all(map(_is_fixed, each.dims[1::2])):
            if not is_merged:
                _reshape_on_entry(graph, value, values["input_ids"], each)
            axes = [f"{each.name}/{axis}" for axis in ("heads", "length", "size")]
            value.shape = ir.Shape([_BATCH, *axes])
            if model.model_type in _FOLDED:
                _fold_on_exit(graph, values[each.fed_by])
                value.shape, each = ir.Shape(axes), replace(each, dims=tuple(axes))
        inputs.append(each)
    return replace(described, inputs=tuple(inputs))


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int)


def _count_positions(
    graph: ir.Graph, positions: ir.Value, ids: ir.Value, mask: ir.Value | None
) -> None:
    """As in PyTorch: `generate` counts the mask's real tokens, and a plain call all tokens."""
    op = _Nodes(positions)
    shape = op("Shape", ids)
    if mask is None:
        counted = op("Expand", op("Range", 0, op("Gather", shape, 1), 1), shape)
    else:
        seen = op("CumSum", op("Cast", mask, to=int(ir.DataType.INT64)), 1)
        new = op("Slice", seen, op("Neg", op("Gather", shape, [1])), [np.iinfo(np.int64).max], [1])
        counted = op("Max", op("Sub", new, 1), 0)
    op.stand_in(graph, counted)
    graph.inputs.remove(positions)


def _take_int64(graph: ir.Graph, mask: ir.Value) -> None:
    assert mask.dtype is not None
    op = _Nodes(mask)
    op.stand_in(graph, op("Cast", mask, to=int(mask.dtype)))
    mask.type = ir.TensorType(ir.DataType.INT64)


def _name_state(state: Input, past: ir.Value, present: ir.Value, model: Model) -> Input:
    assert past.shape is not None
    past.shape = ir.Shape([_BATCH, *past.shape[1:]])
    if model.model_type in _STATE_SPACE:
        for value in (past, present):
            value.name = str(value.name).replace("_recurrent.", "_ssm.")
    return replace(state, name=str(past.name), fed_by=present.name)


def _reshape_on_entry(graph: ir.Graph, past: ir.Value, ids: ir.Value, cache: Input) -> None:
    op, (_, heads, _, size) = _Nodes(past), cache.dims
    shape = op("Concat", op("Gather", op("Shape", ids), [0]), [heads, -1, size], axis=0)
    op.stand_in(graph, op("Reshape", past, shape))


def _fold_on_exit(graph: ir.Graph, present: ir.Value) -> None:
    op, name = _Nodes(present), present.name
    shape = op("Concat", [-1], op("Gather", op("Shape", present), [2, 3]), axis=0)
    folded = op("Reshape", present, shape)
    graph.extend(op.nodes)
    graph.outputs[list(graph.outputs).index(present)] = folded
    present.name = f"{name}/unfolded"
    folded.name, folded.type, folded.shape = name, present.type, ir.Shape([None] * 3)


class _Nodes:
    """New nodes beside an input or output. Plain numbers become int64 constants."""

    def __init__(self, value: ir.Value) -> None:
        self.value, self.readers = value, list(value.uses())
        self.nodes: list[ir.Node] = []

    def __call__(self, kind: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [each if isinstance(each, ir.Value) else self._constant(each) for each in operands]
        name = f"{self.value.name}/js/{kind}_{len(self.nodes)}"
        self.nodes.append(node := ir.node(kind, inputs, attributes, name=name))
        node.outputs[0].name = f"{name}_output"
        return node.outputs[0]

    def stand_in(self, graph: ir.Graph, result: ir.Value) -> None:
        """Those that read the input now read `result`."""
        result.type, result.shape = self.value.type, self.value.shape
        graph.insert_before(graph[0], self.nodes)
        for node, index in self.readers:
            node.replace_input_with(index, result)

    def _constant(self, numbers: Any) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(numbers, np.int64)))
