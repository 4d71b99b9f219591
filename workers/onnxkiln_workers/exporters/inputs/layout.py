"""Describe graphs that are named as Optimum names them: their roles, inputs and head counts."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxkiln_workers.exporters.bundle.manifest import Graph, Input, Meaning, Role
from onnxkiln_workers.exporters.inputs.generator import MEANINGS
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph

PAST, PRESENT = "past_key_values.", "present."
_ROLES: dict[str, Role] = {
    "encoder_model.onnx": "encoder",
    "decoder_model_merged.onnx": "decoder",
    "decoder_model.onnx": "first decoder",
    "decoder_with_past_model.onnx": "cached decoder",
}
_FED_BY = {"encoder_hidden_states": "last_hidden_state", "encoder_attention_mask": "attention_mask"}


def describe_graphs(folder: Path, source: SourceModel) -> tuple[Graph, ...]:
    decodes = signature_of(source).decoder is not None
    graphs = []
    for path in sorted(folder.glob("*.onnx"), key=lambda p: (_ROLES.get(p.name) != "encoder", p)):
        role = _ROLES.get(path.name, "decoder" if decodes else "model")
        graph = load_graph(path).graph
        graphs.append(
            Graph(
                path.name,
                role,
                tuple(_input(value) for value in graph.inputs if not value.is_initializer()),
                tuple(str(value.name) for value in graph.outputs),
                "logits" if decodes and role != "encoder" else None,
                *_heads_and_width(
                    source.config, "decoder" if "decoder" in path.name else "encoder"
                ),
                is_one_stack=not source.config.is_encoder_decoder,
            )
        )
        del graph  # with its weights, before the next is read
    return tuple(graphs)


def input_names(graphs: tuple[Graph, ...]) -> frozenset[str]:
    return frozenset(each.name for graph in graphs for each in graph.inputs)


def _input(value: ir.Value) -> Input:
    name, dtype = str(value.name), (value.dtype or ir.DataType.FLOAT).numpy().name
    dims = tuple(size if isinstance(size, int) else size.value for size in value.shape or ())
    if not name.startswith(PAST):
        return Input(name, MEANINGS.get(name, "data"), dtype, dims, _FED_BY.get(name))
    meaning: Meaning = "cross cache" if ".encoder." in name else "cache"
    return Input(name, meaning, dtype, dims, name.replace(PAST, PRESENT))


def _heads_and_width(config: Any, stack: str) -> tuple[int | None, int | None]:
    """Of that stack, where the config has one of each."""
    if hasattr(inner := getattr(config, stack, None), "to_dict"):
        config = inner
    heads = getattr(config, f"{stack}_attention_heads", None)
    heads = heads or getattr(config, "num_attention_heads", None)
    width = getattr(config, "hidden_size", None)
    if not isinstance(heads, int) or not isinstance(width, int):
        return None, None
    head_size = getattr(config, "head_dim", None) or getattr(config, "d_kv", None)
    return heads, heads * head_size if head_size else width
