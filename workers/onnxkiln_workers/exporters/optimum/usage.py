"""Use a build as its model card says. What PyTorch gives for the same is kept at the export."""

from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import (
    MAX_BOUND,
    TF32_BOUND,
    UNJUDGED,
    Finding,
    Tensors,
    compare,
    expect,
    judge,
)
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.bundle.orders import Usage
from onnxkiln_workers.exporters.bundle.stored import Array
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
from onnxkiln_workers.exporters.pytorch.model import generate, seeded
from onnxkiln_workers.exporters.pytorch.reference import reference_of
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from onnxkiln_workers.pipeline.runtime.progress import counted

PROMPT_LENGTHS = (19, 6, 11)
NEW_TOKENS = 8
SEARCHES = {"generate, greedy": 1, "generate, 3 beams": 3}
_PLAN = "usage-plan"


@dataclass(frozen=True)
class Search:
    """One run of `generate`: the scores that it chose from at each step, and what it chose."""

    inputs: Tensors
    settings: dict[str, Any]
    scores: list[Array]
    tokens: Array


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
    if signature.reads != "dummy" and signature.decoder:
        plan.searches = _searches(source, graphs, notes)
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


def use_folder(bundle: Bundle, folder: Path, provider: Provider, exact: bool) -> Usage:
    """Unless `exact`, the tokens may differ from PyTorch's."""
    plan = bundle.read(_PLAN, _Plan)
    with seeded(0):
        line, names = run_snippet(bundle.manifest.snippet, folder)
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
        # Only a tie is judged by this. The parity cases hold the logits to the model's own noise.
        bound = TF32_BOUND if provider == "cuda" else MAX_BOUND
        for name in counted(plan.searches, "search"):
            lines.append(_generates(names["model"], name, plan.searches[name], bound, exact))
    if plan.library:
        names.clear()  # The snippet's session goes before the library's comes.
        lines += compare_library(plan.library, folder, provider, exact)
    return Usage(lines, outputs)


def _searches(source: TorchModel, graphs: tuple[Graph, ...], notes: list[str]) -> dict[str, Search]:
    sampler, model = Sampler(source, input_names(graphs[:1]) & {"attention_mask"}), source.model
    if needs_mask_repair(usage_signature(source)):
        model = copy(model)  # shares the weights
        exec("\n".join(MASK_REPAIR), {"model": model})
        notes.append(
            "`generate` in transformers 4.49 drops an encoder's attention mask. The usage "
            "snippet restores it, and so did the comparison with PyTorch."
        )
    inputs, pad, searches = _prompts(sampler), sampler.decoder_vocabulary.pad, {}
    for name in counted(SEARCHES, "search"):
        # Everything else comes from each side's own generation config, which is thereby checked.
        settings = source.search_settings(
            pad, num_beams=SEARCHES[name], max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS
        )
        with if_pytorch_takes(f"check '{name}'", notes):
            searches[name] = _search(model, inputs, settings)
    return searches


def _search(model: Any, inputs: Tensors, settings: dict[str, Any]) -> Search:
    steps = []

    def record(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(scores.cpu().numpy().copy())
        return scores

    return Search(inputs, settings, steps, generate(model, inputs, settings, record))


def _generates(model: Any, name: str, wanted: Search, bound: float, exact: bool) -> ParityCase:
    try:
        found = _search(model, wanted.inputs, wanted.settings)
        if not exact:
            finding = _soundness(found, wanted)
        elif np.array_equal(found.tokens, wanted.tokens):
            finding = Finding(0.0)
        else:
            finding = _explain_by_a_tie(model, wanted, bound)
    except MemoryError:
        raise
    except Exception as error:
        finding = Finding(None, one_line(error))
    return judge(name, "tokens", [finding], bound)


def _explain_by_a_tie(model: Any, wanted: Search, bound: float) -> Finding:
    """Generate again, steered: at each step the scores are compared with PyTorch's, then replaced
    by them. If every step agrees, only a tie split the two."""
    findings: list[Finding] = []

    def steer(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(findings) == len(wanted.scores):
            return scores
        theirs = wanted.scores[len(findings)]
        findings.append(compare(scores.cpu().numpy(), expect(theirs)))
        return scores.new_tensor(theirs) if theirs.shape == scores.shape else scores

    steered = generate(model, wanted.inputs, wanted.settings, steer)
    worst = max((np.inf if f.error is None else f.error for f in findings), default=np.inf)
    if worst <= bound and np.array_equal(steered, wanted.tokens):
        return Finding(worst, "A near-tie changed a token; the scores agree at every step.")
    return Finding(None, "they are not PyTorch's, and no tie explains it")


def _soundness(found: Search, wanted: Search) -> Finding:
    # Minus infinity is how `generate` forbids a token.
    if not all((scores < np.inf).all() for scores in found.scores):
        return Finding(None, "their scores overflow")
    if found.tokens.shape != wanted.tokens.shape:
        return Finding(None, f"their shape is {found.tokens.shape}, not {wanted.tokens.shape}")
    return UNJUDGED


def _prompts(sampler: Sampler) -> Tensors:
    """A padded batch."""
    signature = sampler.signature
    if signature.reads == "audio":
        return sampler.clips(2.2, 0.9)
    if signature.reads != "text":
        return sampler.media(2, seconds=0)
    room = (signature.max_length or np.inf) - NEW_TOKENS * (signature.decoder == "causal")
    lengths = [int(max(1, min(length, room))) for length in PROMPT_LENGTHS]
    if signature.decoder == "cross":
        return sampler.text(mask_of(lengths))
    mask = mask_of(lengths, "left")
    return {"input_ids": sampler.decoder_vocabulary.fill(mask), "attention_mask": mask}


def _token_ids(tokenizer: Any) -> list[int]:
    return tokenizer(PROSE, verbose=False)["input_ids"]
