"""Put the loader into an artifact, and hold that copy to PyTorch's `generate`."""

import json
import runpy
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import Finding, Tensors, judge
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.exporters.generation.searches import (
    NEW_TOKENS,
    OnScores,
    Search,
    judge_search,
    prompts,
    search,
    torch_generator,
)
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.layout import input_names
from onnxkiln_workers.exporters.pytorch.model import LoadedModel
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from onnxkiln_workers.exporters.pytorch.state import unchanged
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.pipeline.runtime.sessions import CPU, CUDA, within_the_cpu_limit

LOADER = "onnx_generation.py"
CHECK = f"{LOADER}, greedy"
_SEARCH = "loader-search"


def add_loader(files: Path) -> None:
    shutil.copyfile(onnx_generation.__file__, files / LOADER)


def record(source: LoadedModel, graphs: tuple[Graph, ...], bundle: Bundle) -> list[str]:
    """Keep PyTorch's greedy tokens for a padded batch in the bundle. Returns notes."""
    own = json.loads(source.model.generation_config.to_json_string())
    left_out = onnx_generation.not_followed(own, {"model_type": source.config.model_type})
    notes = []
    if left_out:
        notes.append(f"{LOADER} does not follow the generation config's {', '.join(left_out)}.")
    neutral = onnx_generation.NOT_FOLLOWED
    sampler = Sampler(source, input_names(graphs[:1]) & {"attention_mask"}, graphs)
    # Everything else comes from each side's own generation config, which is thereby checked.
    settings = source.search_settings(
        sampler.decoder_vocabulary.pad,
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        **{name: neutral[name] for name in left_out if name in neutral},
    )
    inputs = prompts(sampler)
    with if_pytorch_takes(f"check '{CHECK}'", notes), unchanged(source.model):
        found = search(torch_generator(source.model), inputs, settings)
        bundle.write(_SEARCH, _first_pass(found), Search)
    return notes


def compare(bundle: Bundle, folder: Path, provider: Provider, exact: bool) -> list[ParityCase]:
    """Run the folder's own loader. Unless `exact`, the tokens may differ from PyTorch's."""
    if not bundle.has(_SEARCH):
        return []
    doing(f"generating with {LOADER}")
    try:
        # An import would leave a __pycache__ in the artifact.
        load = runpy.run_path(str(folder / LOADER))["load"]
        with within_the_cpu_limit():
            model = load(folder, [CUDA if provider == "cuda" else CPU])
    except MemoryError:
        raise
    except Exception as error:
        return [judge(CHECK, "tokens", [Finding(None, one_line(error).replace(str(folder), "."))])]

    def generator(inputs: Tensors, settings: dict[str, Any], on_scores: OnScores) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # The report's notes have them.
            return model.generate(**inputs, **settings, logits_processor=[on_scores])

    return [judge_search(generator, CHECK, bundle.read(_SEARCH, Search), provider, exact)]


def _first_pass(found: Search) -> Search:
    """Whisper returns new tokens alone, and edits them: where they look like timestamps or padding,
    it cuts there and may begin again. The loader is held to what it chose."""
    scores = found.scores[:NEW_TOKENS]
    if len(found.scores) == NEW_TOKENS < found.tokens.shape[1]:
        return found
    return replace(found, scores=scores, tokens=np.stack(scores, 1).argmax(-1))
