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
from transformers import PretrainedConfig

from onnxkiln_workers.exporters.checkpoint.quiet import quiet
from onnxkiln_workers.exporters.optimum.loader_cache import guessed_cache


def accept_the_loaders_cache(model: ir.Model, config: PretrainedConfig) -> bool:
    """Rewrite `model` where the guess is wrong, and say whether it was."""
    graph = model.graph
    caches = {
        value: (value.shape[1], value.shape[3])
        for value in graph.inputs
        if str(value.name).startswith("past_key_values.") and value.shape and len(value.shape) == 4
    }
    if not caches:
        return False
    merged = any(value.name == "use_cache_branch" for value in graph.inputs)
    with quiet():
        guess = guessed_cache(config, merged)
    wrong = {
        value: (heads, size)
        for value, (heads, size) in caches.items()
        if isinstance(heads, int) and isinstance(size, int) and guess not in (None, (heads, size))
    }
    for value, (heads, size) in wrong.items():
        assert value.shape is not None
        if not merged:
            _reshape_on_entry(graph, value, heads, size)
        # Keys and values get names of their own: a name promises that two sizes are equal.
        kind = str(value.name).rpartition(".")[2]
        value.shape = ir.Shape([value.shape[0], "cache_heads", value.shape[2], f"{kind}_size"])
    return bool(wrong)


def _reshape_on_entry(graph: ir.Graph, cache: ir.Value, heads: int, size: int) -> None:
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
