"""The model card's snippet for a traced model, and the check that it gives the source's answer."""

from pathlib import Path

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.bundle.orders import Usage
from onnxkiln_workers.exporters.generation import check as loader
from onnxkiln_workers.exporters.generation.snippet import generation_snippet
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.inputs.snippets import (
    SNIPPET,
    bare_sessions,
    preparation,
    run_snippet,
    session_call,
)
from onnxkiln_workers.exporters.pytorch.reference import reference_of
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from onnxkiln_workers.exporters.traced.model import TracedModel


def prepare_usage(
    source: TracedModel,
    graphs: tuple[Graph, ...],
    bundle: Bundle,
    provider: Provider,
    notes: list[str],
) -> str:
    """Returns the snippet."""
    signature = signature_of(source)
    if signature.decoder:
        loader.add_loader(bundle.files)
        notes += loader.record(source, graphs, bundle)
        return generation_snippet(source, provider)
    prepare = preparation(graphs[0], "onnxruntime")
    if feed := run_snippet(prepare, bundle.files)[1].get("feed"):
        with if_pytorch_takes("snippet's case", notes):
            case = Case(SNIPPET, feed)
            bundle.write(SNIPPET_CASE, reference_of(source, signature, case, graphs), Reference)
            return prepare + session_call(graphs[0], provider)
    return bare_sessions(provider)  # Nothing beside the model makes its inputs.


def use_folder(bundle: Bundle, folder: Path, provider: Provider, exact: bool) -> Usage:
    """Unless `exact`, the tokens may differ from PyTorch's."""
    line, names = run_snippet(bundle.manifest.snippet, folder)
    outputs = names.get("outputs")
    names.clear()  # The snippet's sessions go before others come.
    return Usage([line, *loader.compare(bundle, folder, provider, exact)], outputs)
