"""Use a build as its model card says. What PyTorch gives for the same is kept at the export."""

from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.agreement import (
    Finding,
    judge,
)
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.generation import GREEDY, LOADER, Search
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.bundle.orders import Usage
from onnxkiln_workers.exporters.generation import check as loader
from onnxkiln_workers.exporters.generation.searches import (
    NEW_TOKENS,
    judge_search,
    prompts,
    search,
    torch_generator,
)
from onnxkiln_workers.exporters.generation.snippet import generation_snippet
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.layout import input_names
from onnxkiln_workers.exporters.inputs.snippets import SNIPPET, run_snippet
from onnxkiln_workers.exporters.inputs.text import PROSE
from onnxkiln_workers.exporters.optimum.sentence_library import (
    Answers,
    SentenceModel,
    compare_library,
    source_answers,
)
from onnxkiln_workers.exporters.optimum.snippet import (
    MASK_REPAIR,
    needs_mask_repair,
    usage_signature,
    usage_snippet,
)
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.exporters.pytorch.model import seeded
from onnxkiln_workers.exporters.pytorch.reference import reference_of
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from onnxkiln_workers.pipeline.runtime.progress import counted

SEARCHES = {"generate, greedy": 1, "generate, 3 beams": 3}
_PLAN = "usage-plan"


@dataclass
class _Plan:
    token_ids: list[int] | None = None
    searches: dict[str, Search] = field(default_factory=dict)
    library: Answers | None = None


def prepare_usage(source: TorchModel, graphs: tuple[Graph, ...], bundle: Bundle) -> list[str]:
    """Returns notes."""
    signature, plan, notes = usage_signature(source), _Plan(), list[str]()
    if signature.reads == "text" and source.tokenizer is not None:
        with suppress(Exception):  # It takes no plain text, and so the snippet has no tokenizer.
            plan.token_ids = _token_ids(deepcopy(source.tokenizer))
    if signature.decoder:
        generating = _with_mask_repair(source, notes)
        loader.add_loader(bundle.files)
        notes += loader.record(generating, graphs, bundle)
        if signature.reads != "dummy":
            plan.searches = _searches(generating, graphs, notes)
    elif signature.reads != "dummy":
        with seeded(0):
            _, names = run_snippet(usage_snippet(source, inputs_only=True), bundle.files)
        if names:  # Otherwise the whole snippet will fail too, and say why.
            case = Case(SNIPPET, {name: value.numpy() for name, value in names["inputs"].items()})
            with if_pytorch_takes("snippet's case", notes):
                bundle.write(SNIPPET_CASE, reference_of(source, signature, case, ()), Reference)
    if isinstance(source, SentenceModel):
        plan.library = source_answers(source, notes)
    bundle.write(_PLAN, plan, _Plan)
    return notes


def snippets(source: TorchModel, bundle: Bundle, provider: Provider) -> tuple[str, str]:
    """The card's, and Optimum's where that comes second: the artifact's own loader is faster."""
    in_optimum = usage_snippet(source, provider)
    if bundle.has(GREEDY) and usage_signature(source).reads != "dummy":
        return generation_snippet(source, provider), in_optimum
    return in_optimum, ""


def use_folder(bundle: Bundle, folder: Path, provider: Provider, exact: bool) -> Usage:
    """Unless `exact`, the tokens may differ from PyTorch's."""
    plan, manifest = bundle.read(_PLAN, _Plan), bundle.manifest
    with seeded(0):
        line, names = run_snippet(manifest.optimum_snippet or manifest.snippet, folder)
    lines, outputs = [line], None
    if plan.token_ids is not None and "tokenizer" in names:
        same = _token_ids(names["tokenizer"]) == plan.token_ids
        finding = Finding(0.0) if same else Finding(None, "the packaged tokenizer's differ")
        lines.append(judge(SNIPPET, "token ids", [finding]))
    if "outputs" in names and not bundle.has(SNIPPET_CASE):
        lines.append(judge(SNIPPET, "outputs", [Finding(None, "PyTorch does not take its inputs")]))
    elif "outputs" in names:
        outputs = {n: torch.as_tensor(v).cpu().numpy() for n, v in names["outputs"].items()}
    if "tokens" in names:
        for name in counted(plan.searches, "search"):
            wanted = plan.searches[name]
            lines.append(
                judge_search(torch_generator(names["model"]), name, wanted, provider, exact)
            )
    names.clear()  # The snippet's sessions go before others come.
    if manifest.optimum_snippet:
        line, names = run_snippet(manifest.snippet, folder)
        lines.append(line.model_copy(update={"output": f"the run of {LOADER}"}))
    lines += loader.compare(bundle, folder, provider, exact, names.get("model"))
    if plan.library:
        lines += compare_library(plan.library, folder, provider, exact)
    return Usage(lines, outputs)


def _with_mask_repair(source: TorchModel, notes: list[str]) -> TorchModel:
    if not needs_mask_repair(usage_signature(source)):
        return source
    model = copy(source.model)  # shares the weights
    exec("\n".join(MASK_REPAIR), {"model": model})
    notes.append(
        "`generate` in transformers 4.49 drops an encoder's attention mask. The usage "
        "snippet restores it, and so did the comparison with PyTorch."
    )
    return replace(source, model=model)


def _searches(source: TorchModel, graphs: tuple[Graph, ...], notes: list[str]) -> dict[str, Search]:
    sampler = Sampler(source, input_names(graphs[:1]) & {"attention_mask"})
    inputs, pad, searches = prompts(sampler), sampler.decoder_vocabulary.pad, {}
    for name in counted(SEARCHES, "search"):
        # Everything else comes from each side's own generation config, which is thereby checked.
        settings = source.search_settings(
            pad, num_beams=SEARCHES[name], max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS
        )
        with if_pytorch_takes(f"check '{name}'", notes):
            searches[name] = search(torch_generator(source.model), inputs, settings)
    return searches


def _token_ids(tokenizer: Any) -> list[int]:
    return tokenizer(PROSE, verbose=False)["input_ids"]
