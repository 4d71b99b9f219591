"""Move a build's graphs to where transformers.js looks, and write the configs that it reads."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.exporters.bundle.generation import LOADER
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.bundle.preprocessing import Tokenizer
from onnxkiln_workers.pipeline.consumers.transformers_js.interface import adapt
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model, read_json
from onnxkiln_workers.pipeline.runtime.graph_files import data_file, load_graph, save_graph
from onnxkiln_workers.targets.transformers_js import VERSIONS, versions_with

# The library's name for each precision, and what it adds to a file's name.
DTYPES: dict[Precision, tuple[str, str]] = {
    "fp32": ("fp32", ""),
    "fp16": ("fp16", "_fp16"),
    "int8": ("q8", "_quantized"),
    "int4": ("q4", "_q4"),
}
# The library gives token types by the class's name alone. This name changes nothing else there,
# and unlike BERT's it lets transformers read any tokenizer.json.
_WITH_TYPES = "DebertaV2Tokenizer"


def lay_out(folder: Path, model: Model, precision: Precision) -> dict[str, Graph]:
    """Returns the graphs as they are now, by their former files."""
    dtype, suffix = DTYPES[precision]
    (folder / "onnx").mkdir()
    graphs = {}
    # Towers get their own weights: the library fetches no data file but a graph's own.
    for graph in (*model.manifest.graphs, *model.manifest.towers):
        file, loaded = f"onnx/{Path(graph.file).stem}{suffix}.onnx", load_graph(folder / graph.file)
        graphs[graph.file] = replace(adapt(loaded.graph, graph, model), file=file)
        save_graph(loaded, folder / file)
        del loaded
    former = [folder / file for file in graphs]
    for path in (*former, *map(data_file, former), folder / LOADER):  # It would find no graph.
        path.unlink(missing_ok=True)

    # Without a dtype, Node looks for fp32 and a browser for q8.
    own: dict[str, Any] = {"dtype": dtype}
    if precision == "fp16" and model.generates:
        own["kv_cache_dtype"] = "float16"
    paths = [folder / graph.file for graph in graphs.values()]
    if large := {path.name: 1 for path in paths if data_file(path).exists()}:
        own["use_external_data_format"] = large
    _write(folder / "config.json", _config(model) | {"transformers.js_config": own})
    if model.generates:
        _write(path := folder / "generation_config.json", _generation_config(read_json(path)))
    if model.tokenizer:
        _write_tokenizer(folder, model, model.tokenizer)
    if model.processor and model.reads != {"text"}:
        _write(folder / "preprocessor_config.json", _processor_config(model, model.processor))
    return graphs


def _config(model: Model) -> dict[str, Any]:
    config = dict(model.config)
    if config.get("multi_query"):  # The library would feed keys and values as one tensor.
        del config["multi_query"]  # For transformers, true is the default.
    if model.task == "text-generation":  # A multimodal class makes it look for further graphs.
        names = config.get("architectures") or ()
        config["architectures"] = [n for n in names if not n.endswith("ForConditionalGeneration")]
    return config


def _generation_config(config: dict[str, Any]) -> dict[str, Any]:
    """Version 3.8 has no `suppress_tokens`."""
    if suppressed := [[token] for token in config.get("suppress_tokens") or ()]:
        return config | {"bad_words_ids": (config.get("bad_words_ids") or []) + suppressed}
    return config


def _write_tokenizer(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    if tokenizer.definition:
        _write(folder / "tokenizer.json", _with_joined_merges(tokenizer.definition), indent=None)
    config = read_json(folder / "tokenizer_config.json") | tokenizer.special_tokens
    config |= {name: value for name, value in tokenizer.settings.items() if value is not None}
    if limit := read_json(folder / "sentence_bert_config.json").get("max_seq_length"):
        config["model_max_length"] = limit
    kind = config["tokenizer_class"].removesuffix("Fast")
    gives_types = versions_with("tokenizers with token types", kind) == VERSIONS
    takes_types = any(each.meaning == "token types" for each in model.manifest.graphs[0].inputs)
    if takes_types and gives_types != tokenizer.gives_token_types:
        config["tokenizer_class"] = "PreTrainedTokenizerFast" if gives_types else _WITH_TYPES
    # Its generation pipeline adds a prompt's special tokens only where this says so.
    for _, encoding in tokenizer.encoded[:1] if model.task == "text-generation" else ():
        added = (tokenizer.definition or read_json(folder / "tokenizer.json"))["added_tokens"]
        config["add_bos_token"] = any(t["id"] == encoding["input_ids"][0] for t in added)
    config.pop("target_lang", None)  # tokenizer.json holds that language's vocabulary alone.
    _write(folder / "tokenizer_config.json", config)
    if not (path := folder / "special_tokens_map.json").exists():  # fastembed reads it.
        _write(path, tokenizer.special_tokens)


def _with_joined_merges(definition: dict[str, Any]) -> dict[str, Any]:
    """fastembed reads only this older form, which has no room for a token with a space."""
    merges = definition["model"].get("merges")
    if not merges or any(" " in token for merge in merges for token in merge):
        return definition
    return definition | {"model": definition["model"] | {"merges": list(map(" ".join, merges))}}


def _processor_config(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    key = "image_processor_type" if "image" in model.reads else "feature_extractor_type"
    others = ("image_processor_type", "feature_extractor_type", "processor_class")
    kept = {n: value for n, value in settings.items() if value is not None and n not in others}
    # With a processor's class, the library loads its part by that class's own rules.
    named = settings.get("processor_class")
    is_known = versions_with("processors", str(named)) == VERSIONS
    return kept | {key: model.processor_class} | ({"processor_class": named} if is_known else {})


def _write(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    path.write_text(json.dumps(content, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")
