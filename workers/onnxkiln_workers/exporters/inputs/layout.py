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
STATES = ("past_conv.", "past_recurrent.")
# In a graph's metadata: the most tokens in a row that it takes.
LONGEST_KEY = "max_sequence_length"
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
        model = load_graph(path)
        if role == "first decoder" and any(PAST in str(v.name) for v in model.graph.inputs):
            role = "decoder"
        graph, longest = model.graph, int(model.metadata_props.get(LONGEST_KEY, 0)) or None
        graphs.append(
            Graph(
                path.name,
                role,
                tuple(_input(v, longest) for v in graph.inputs if not _is_weight(v)),
                tuple(str(value.name) for value in graph.outputs),
                "logits" if decodes and role != "encoder" else None,
                *_heads_and_width(
                    source.config, "decoder" if "decoder" in path.name else "encoder"
                ),
                is_one_stack=not source.config.is_encoder_decoder,
            )
        )
        del model, graph  # with its weights, before the next is read
    return tuple(graphs)


def present_name(past: str) -> str:
    """The output that feeds an input of the cache."""
    return past.replace(PAST, PRESENT).replace("past_", "present_")


def input_names(graphs: tuple[Graph, ...]) -> frozenset[str]:
    return frozenset(each.name for graph in graphs for each in graph.inputs)


def _is_weight(value: ir.Value) -> bool:
    """Old exporters list weights among the inputs. An optional input has free axes."""
    return value.is_initializer() and (value.shape is None or value.shape.is_static())


def _input(value: ir.Value, longest: int | None) -> Input:
    name, dtype = str(value.name), (value.dtype or ir.DataType.FLOAT).numpy().name
    dims = tuple(size if isinstance(size, int) else size.value for size in value.shape or ())
    if name.startswith(STATES):
        return Input(name, "state", dtype, dims, present_name(name))
    if not name.startswith(PAST):
        return Input(
            name,
            MEANINGS.get(name, "data"),
            dtype,
            dims,
            _FED_BY.get(name),
            has_default=value.is_initializer(),
            longest=longest if name == "input_ids" else None,
        )
    meaning: Meaning = "cross cache" if ".encoder." in name else "cache"
    return Input(name, meaning, dtype, dims, present_name(name))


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
