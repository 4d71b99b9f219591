"""Record a run of `generate`, and judge another generator's tokens against it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import (
    BOUND,
    MAX_BOUND,
    TF32_BOUND,
    UNJUDGED,
    Finding,
    Tensors,
    compare,
    expect,
    judge,
)
from onnxkiln_workers.exporters.bundle.generation import Search
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.pytorch.model import generate

PROMPT_LENGTHS = (19, 6, 11)
NEW_TOKENS = 8

# The sequences so far and the next token's scores -> the scores to choose from.
OnScores = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Inputs and settings -> tokens.
Generator = Callable[[Tensors, dict[str, Any], OnScores], np.ndarray]


def torch_generator(model: Any) -> Generator:
    """Of a PyTorch model, or of Optimum's class around an artifact."""

    def run(inputs: Tensors, settings: dict[str, Any], on_scores: OnScores) -> np.ndarray:
        def on_tensors(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.new_tensor(on_scores(ids.cpu().numpy(), scores.cpu().numpy()))

        return generate(model, inputs, settings, on_tensors)

    return run


def search(generator: Generator, inputs: Tensors, settings: dict[str, Any]) -> Search:
    steps = []

    def record(_: np.ndarray, scores: np.ndarray) -> np.ndarray:
        steps.append(scores.copy())
        return scores

    return Search(inputs, settings, steps, generator(inputs, settings, record))


def judge_search(
    generator: Generator,
    name: str,
    wanted: Search,
    provider: Provider,
    exact: bool,
    parity_bound: float = BOUND,
) -> ParityCase:
    """Unless `exact`, the tokens may differ from those wanted."""
    # Only a tie is judged by this. The parity cases hold the logits to the model's own noise.
    bound = max(parity_bound, TF32_BOUND if provider == "cuda" else MAX_BOUND)
    try:
        found = search(generator, wanted.inputs, wanted.settings)
        if not exact:
            finding = _soundness(found, wanted)
        elif np.array_equal(found.tokens, wanted.tokens):
            finding = Finding(0.0)
        else:
            finding = _explain_by_a_tie(generator, wanted, bound)
    except MemoryError:
        raise
    except Exception as error:
        finding = Finding(None, one_line(error))
    return judge(name, "tokens", [finding], bound)


def _explain_by_a_tie(generator: Generator, wanted: Search, bound: float) -> Finding:
    """Generate again, steered: at each step the scores are compared with PyTorch's, then replaced
    by them. If every step agrees, only a tie split the two."""
    findings: list[Finding] = []

    def steer(_: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if len(findings) == len(wanted.scores):
            return scores
        theirs = wanted.scores[len(findings)]
        findings.append(compare(scores, expect(theirs)))
        return theirs if theirs.shape == scores.shape else scores

    steered = generator(wanted.inputs, wanted.settings, steer)
    worst = max((np.inf if f.error is None else f.error for f in findings), default=np.inf)
    if worst <= bound and np.array_equal(steered, wanted.tokens):
        return Finding(worst, "A near-tie changed a token; the scores agree at every step.")
    return Finding(None, "they are not the source's, and no tie explains it")


def _soundness(found: Search, wanted: Search) -> Finding:
    # Minus infinity is how `generate` forbids a token.
    if not all((scores < np.inf).all() for scores in found.scores):
        return Finding(None, "their scores overflow")
    if found.tokens.shape != wanted.tokens.shape:
        return Finding(None, f"their shape is {found.tokens.shape}, not {wanted.tokens.shape}")
    return UNJUDGED


def prompts(sampler: Sampler) -> Tensors:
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
