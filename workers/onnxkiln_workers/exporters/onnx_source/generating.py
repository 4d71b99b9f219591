"""Give graphs that generate the loader and its snippet, if those work on the input graphs."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.generation import LOADER
from onnxkiln_workers.exporters.generation.check import add_loader, record_graphs
from onnxkiln_workers.exporters.generation.snippet import generation_snippet
from onnxkiln_workers.exporters.inputs.snippets import run_snippet
from onnxkiln_workers.exporters.onnx_source.graph_model import GraphModel
from onnxkiln_workers.pipeline.runtime.graph_files import link_or_copy
from onnxkiln_workers.pipeline.runtime.progress import doing


def offer_loader(
    model: GraphModel, provider: Provider, bundle: Bundle
) -> tuple[str | None, list[str]]:
    """The snippet, unless it fails on the input graphs, and notes. It closes the model's runner."""
    model.runner.close()  # Its sessions go before the loader's come.
    if any(graph.draws_random for graph in model.graphs):
        return None, [f"There is no {LOADER}, as the tokens of a random graph cannot be checked."]
    doing(f"generating with {LOADER}")
    with TemporaryDirectory(dir=bundle.folder) as scratch:
        folder = shutil.copytree(bundle.files, Path(scratch, "source"))
        shutil.copytree(bundle.plain, folder, copy_function=link_or_copy, dirs_exist_ok=True)
        add_loader(folder)
        try:
            notes = record_graphs(folder, model.sampler, provider, bundle)
        except MemoryError:
            raise
        except Exception as error:
            cause = one_line(error).replace(str(folder), ".")
            return None, [f"There is no {LOADER}, as it fails on the input graphs ({cause})."]
        add_loader(bundle.files)
        snippet = generation_snippet(model, provider)
        trial, _ = run_snippet(snippet, folder)
    if trial.passed:
        return snippet, notes
    why = f"The snippet only opens the graphs, as one that generates fails ({trial.detail})."
    return None, [*notes, why]
