"""Let a graph accept the empty first cache that Optimum's loader makes for it.

`ORTModelFor*` guesses that cache's head count and head size from the config. The guess is wrong
where the head size is not the hidden size over the heads, or where the loader does not know that
keys and values are grouped, and the first step then fails. The cache is empty, so its shape
carries nothing:

    past [batch, 2, length, 32]   ->   Reshape(past [batch, heads, length, size], [0, 2, 0, 32])

A merged decoder does not read its cache in the first step, and needs no Reshape.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.exporters.bundle.manifest import Graph


def accept_the_loaders_cache(model: ir.Model, graph: Graph) -> None:
    """Rewrite `model` where the guess is wrong."""
    wrong = {
        each.name: each.dims[1::2]
        for each in graph.inputs
        if each.holds_keys
        and len(each.dims) == 4
        and all(isinstance(size, int) for size in each.dims[1::2])
        and graph.loader_cache not in (None, each.dims[1::2])
    }
    for value in (value for value in model.graph.inputs if value.name in wrong):
        assert value.shape is not None
        if not any(each.meaning == "flag" for each in graph.inputs):
            _reshape_on_entry(model.graph, value, *wrong[str(value.name)])
        # Keys and values get names of their own: a name promises that two sizes are equal.
        kind = str(value.name).rpartition(".")[2]
        value.shape = ir.Shape([value.shape[0], "cache_heads", value.shape[2], f"{kind}_size"])


def _reshape_on_entry(graph: ir.Graph, cache: ir.Value, *sizes: object) -> None:
    heads, size = sizes
    readers = list(cache.uses())
    target = ir.tensor(np.array([0, heads, 0, size], dtype=np.int64))
    shape = ir.node("Constant", [], {"value": target})
    reshape = ir.node("Reshape", [cache, shape.outputs[0]])
    shape.outputs[0].name = f"{cache.name}/shape"
    reshaped = reshape.outputs[0]
    reshaped.name, reshaped.type, reshaped.shape = f"{cache.name}/reshaped", cache.type, cache.shape
    graph.insert_before(graph[0], [shape, reshape])
    for node, index in readers:
        node.replace_input_with(index, reshaped)
