"""Put the loader into an artifact, and hold that copy to the tokens that the source generates."""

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
from onnxkiln_workers.exporters.bundle.generation import GREEDY, LOADER, Search
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.generation import onnx_generation
from onnxkiln_workers.exporters.generation.prompting import record_prompting, record_timed_prompt
from onnxkiln_workers.exporters.generation.searches import (
    NEW_TOKENS,
    Generator,
    OnScores,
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

CHECK = f"{LOADER}, greedy"


def add_loader(files: Path) -> None:
    shutil.copyfile(onnx_generation.__file__, files / LOADER)


def record(source: LoadedModel, graphs: tuple[Graph, ...], bundle: Bundle) -> list[str]:
    """Keep PyTorch's greedy tokens for a padded batch in the bundle. Returns notes."""
    own = json.loads(source.model.generation_config.to_json_string())
    left_out = onnx_generation.not_followed(own, {"model_type": source.config.model_type})
    notes, neutral = _notes_on(left_out), onnx_generation.NOT_FOLLOWED
    sampler = Sampler(source, input_names(graphs[:1]) & {"attention_mask"}, graphs)
    record_prompting(sampler, bundle)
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
        bundle.write(GREEDY, _first_pass(found), Search)
    if bundle.has(GREEDY):
        record_timed_prompt(sampler, bundle)
    return notes


def record_graphs(folder: Path, sampler: Sampler, provider: Provider, bundle: Bundle) -> list[str]:
    """Keep the greedy tokens that the loader in `folder` gets from a source's graphs there.

    Returns notes. Raises whatever the loader does on graphs that it cannot drive.
    """
    record_prompting(sampler, bundle)
    model = _load(folder, provider)
    settings = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    found = search(_generator(model), prompts(sampler), settings)
    if not all((scores < np.inf).all() for scores in found.scores):
        raise ValueError("the scores of a padded batch are not finite")
    bundle.write(GREEDY, found, Search)
    record_timed_prompt(sampler, bundle)
    return _notes_on(onnx_generation.not_followed(model.generation_config, model.config))


def compare(
    bundle: Bundle, folder: Path, provider: Provider, exact: bool, loaded: Any = None
) -> list[ParityCase]:
    """Run the folder's own loader, which a snippet may have `loaded` already.

    Unless `exact`, the tokens may differ from the source's.
    """
    if not bundle.has(GREEDY):
        return []
    doing(f"generating with {LOADER}")
    try:
        model = loaded or _load(folder, provider)
    except MemoryError:
        raise
    except Exception as error:
        return [judge(CHECK, "tokens", [Finding(None, one_line(error).replace(str(folder), "."))])]
    wanted, bound = bundle.read(GREEDY, Search), bundle.manifest.bound
    return [judge_search(_generator(model), CHECK, wanted, provider, exact, bound)]


def _load(folder: Path, provider: Provider) -> onnx_generation.Model:
    # An import would leave a __pycache__ in the artifact.
    load = runpy.run_path(str(folder / LOADER))["load"]
    with within_the_cpu_limit():
        return load(folder, [CUDA if provider == "cuda" else CPU])


def _generator(model: onnx_generation.Model) -> Generator:
    def generator(inputs: Tensors, settings: dict[str, Any], on_scores: OnScores) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # The report's notes have them.
            return model.generate(**inputs, **settings, logits_processor=[on_scores])

    return generator


def _notes_on(left_out: list[str]) -> list[str]:
    note = f"{LOADER} does not follow the generation config's {', '.join(left_out)}."
    return [note] if left_out else []


def _first_pass(found: Search) -> Search:
    """Whisper returns new tokens alone, and edits them: where they look like timestamps or padding,
    it cuts there and may begin again. The loader is held to what it chose."""
    scores = found.scores[:NEW_TOKENS]
    if len(found.scores) == NEW_TOKENS < found.tokens.shape[1]:
        return found
    return replace(found, scores=scores, tokens=np.stack(scores, 1).argmax(-1))
