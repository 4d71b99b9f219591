"""Bring a report in line with the folder as transformers.js gets it, and say what that costs."""

from collections.abc import Iterator
from pathlib import Path

from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.exporters.bundle.generation import LOADER
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.inputs.snippets import SNIPPET
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model, read_json
from onnxkiln_workers.pipeline.consumers.transformers_js.snippet import embeds_sentences
from onnxkiln_workers.pipeline.runtime.graph_files import data_file
from onnxkiln_workers.targets.transformers_js import NEWEST, VERSIONS

# Notes with these words are about Python's loaders, or about files as they lay before.
_OUTDATED = (LOADER, "get_overridable_initializers", 'backend="onnx"', "model.onnx_data")
# Settings of `generate` that the library leaves out, with the values at which they do nothing.
_NOT_FOLLOWED = {"num_beams": 1, "top_p": 1, "min_p": 0, "typical_p": 1, "sequence_bias": None}


def restate(report: Report, graphs: dict[str, Graph]) -> None:
    """`graphs` are by their former files."""
    for graph in report.graphs:
        graph.file = graphs[graph.file].file
    report.layers = [
        layer.model_copy(update={"file": graphs[layer.file].file}) for layer in report.layers
    ]
    report.notes = [note for note in report.notes if not any(word in note for word in _OUTDATED)]
    for line in (line for line in report.parity.cases if line.name == SNIPPET):
        line.name = "loaded in Python, before the layout"


def costs(
    folder: Path, model: Model, graphs: dict[str, Graph], pooling: str | None
) -> Iterator[str]:
    if model.versions != VERSIONS:
        yield f"Only version 4 of transformers.js knows this model; {NEWEST} is the one tested."
    if any(data_file(folder / graph.file).exists() for graph in graphs.values()):
        yield "Weights past 2 GB load under Node, but a browser cannot hold them."
    if model.manifest.towers:
        yield "Each tower holds its own copy of its weights, so that a page fetches one file."
    if embeds_sentences(model) and not pooling:
        yield (
            "The pipeline's own pooling does not give this model's embeddings. Read "
            "`sentence_embedding`, as the snippet does."
        )
    if read_json(folder / "sentence_bert_config.json").get("do_lower_case"):
        yield "sentence-transformers lowers each text for this model. Do so before the pipeline."
    settings = read_json(folder / "generation_config.json") if model.generates else {}
    if left := [n for n, idle in _NOT_FOLLOWED.items() if settings.get(n) not in (None, idle)]:
        yield f"transformers.js does not follow the generation config's {', '.join(left)}."
    if settings.get("is_multilingual"):
        yield "transformers.js does not detect the language: it takes English, unless it is told."
