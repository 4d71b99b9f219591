"""Name a model's two towers in its bundle, and use them as the model card says."""

from dataclasses import replace
from pathlib import Path

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.manifest import Manifest
from onnxkiln_workers.exporters.bundle.orders import Usage
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.layout import input_names
from onnxkiln_workers.exporters.inputs.snippets import SNIPPET, bare_sessions, run_snippet
from onnxkiln_workers.exporters.inputs.towers import EMBEDDINGS, calls, preparation, towers_of
from onnxkiln_workers.exporters.pytorch.model import LoadedModel
from onnxkiln_workers.exporters.pytorch.reference import reference_of
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes


def with_towers(
    source: LoadedModel, manifest: Manifest, bundle: Bundle, provider: Provider
) -> Manifest:
    """And with their snippet, whose case is written. Any other model's manifest stays as it is."""
    graphs = manifest.graphs
    if not (source.has_towers and (towers := towers_of(bundle.plain, graphs[0]))):
        return manifest
    sampler = Sampler(source, input_names(graphs), graphs)
    first, snippet, notes = preparation(sampler, towers), bare_sessions(provider), [*manifest.notes]
    line, names = run_snippet(first, bundle.files)
    if line.passed:
        signature = replace(sampler.signature, outputs=tuple(EMBEDDINGS.values()))
        case = Case(SNIPPET, names["text_feed"] | names["image_feed"])
        with if_pytorch_takes("snippet's case", notes):
            bundle.write(SNIPPET_CASE, reference_of(source, signature, case, ()), Reference)
            snippet = first + calls(provider)
    else:
        notes.append(f"The snippet only opens the graphs: the preprocessing fails ({line.detail}).")
    return replace(manifest, towers=towers, snippet=snippet, notes=tuple(notes))


def use_towers(bundle: Bundle, folder: Path) -> Usage:
    line, names = run_snippet(bundle.manifest.snippet, folder)
    return Usage([line], {n: names[n] for n in EMBEDDINGS.values() if n in names} or None)
