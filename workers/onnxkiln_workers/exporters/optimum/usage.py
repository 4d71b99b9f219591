"""Use a packaged folder as its model card says, and compare what comes out with PyTorch."""

import warnings
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.exporters.bundle.agreement import (
    BOUND,
    MAX_BOUND,
    Finding,
    Tensors,
    bound_for,
    compare,
    distance,
    expect,
    is_near_miss,
    judge,
    widening_note,
)
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.signature import Form
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.text import PROSE
from onnxkiln_workers.exporters.optimum.reference import as_torch, jittered_references, reference_of
from onnxkiln_workers.exporters.optimum.snippet import (
    MASK_REPAIR,
    PLAIN_SEARCH,
    needs_mask_repair,
    usage_form,
    usage_snippet,
)
from onnxkiln_workers.pipeline.runtime.sessions import within_the_cpu_limit
from onnxkiln_workers.pipeline.verify.soundness import UNJUDGED, soundness

SNIPPET = "the model card's snippet"
PROMPT_LENGTHS = (19, 6, 11)
NEW_TOKENS = 8
SEARCHES = {"generate, greedy": 1, "generate, 3 beams": 3}
# The snippet's one short input may give a lone score near zero; scores live on a scale of 1.
USUAL_PEAK = 1.0
# A user's CUDA session multiplies in TF32, with 10 bits of mantissa. `verify` turns that off.
TF32_BOUND = 2e-2


@dataclass
class Search:
    """One run of `generate`: the scores that it chose from at each step, and what it chose."""

    scores: list[torch.Tensor] = field(default_factory=list)
    tokens: torch.Tensor | None = None

    def record(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.scores.append(scores.clone())
        return scores


class UsageCheck:
    def __init__(self, subject: Subject, provider: Provider) -> None:
        self._subject = subject
        self._provider = provider
        self._bound = TF32_BOUND if provider == "cuda" else BOUND
        self._searches: dict[int, Search] = {}
        self.notes: list[str] = []

    def run(self, folder: Path, exact: bool = True) -> Parity:
        """Unless `exact`, the results need only be sound, and may differ from PyTorch's."""
        with warnings.catch_warnings(action="ignore"), within_the_cpu_limit():
            return Parity.of(self._cases(folder, exact))

    def _cases(self, folder: Path, exact: bool) -> Iterator[ParityCase]:
        subject, form = self._subject, usage_form(self._subject)
        names: dict[str, Any] = {"print": lambda *_: None}
        try:
            exec(usage_snippet(subject, self._provider, str(folder)), names)
        except MemoryError:
            raise
        except Exception as error:
            cause = one_line(error).replace(str(folder), ".")
            yield judge(SNIPPET, "the run", [Finding(None, cause)])
            return
        yield judge(SNIPPET, "the run", [Finding(0.0)])
        if form.source == "text" and "tokenizer" in names:
            yield judge(SNIPPET, "token ids", [_same_ids(subject.tokenizer, names["tokenizer"])])
        if "outputs" in names:
            yield from self._outputs(form, names["inputs"], names["outputs"], exact)
        if "tokens" in names:
            yield from self._generation(form, names["model"], exact)

    def _outputs(self, form: Form, inputs: Any, outputs: Any, exact: bool) -> Iterator[ParityCase]:
        case = Case(SNIPPET, {name: value.numpy() for name, value in inputs.items()})
        (expected,) = reference_of(self._subject, form, case, case.inputs)
        for name in form.outputs:
            if name in outputs:
                actual = torch.as_tensor(outputs[name]).cpu().numpy()
                want = expected[name]
                finding = compare(actual, want, USUAL_PEAK) if exact else soundness(actual, want)
            else:
                finding = Finding(None, "the graph lacks this output")
            line = judge(SNIPPET, name, [finding], self._bound)
            if is_near_miss(line):
                others = jittered_references(self._subject, form, case, case.inputs)
                noise = [distance(other[0][name], expected[name], USUAL_PEAK) for other in others]
                line = judge(SNIPPET, name, [finding], bound_for(noise))
                self.notes += widening_note([line])
            yield line

    def _generation(self, form: Form, model: Any, exact: bool) -> Iterator[ParityCase]:
        encoder = getattr(model, "encoder", model)
        sampler = Sampler(self._subject, set(encoder.input_names) & {"attention_mask"})
        inputs = _prompts(sampler)
        original = self._subject.model
        # Only a tie is judged by this. `verify` holds the logits to the model's own noise.
        bound = max(self._bound, MAX_BOUND)
        if needs_mask_repair(form):
            original = copy(original)  # shares the weights
            exec("\n".join(MASK_REPAIR), {"model": original})
            self.notes.append(
                "`generate` in transformers 4.49 drops an encoder's attention mask. The usage "
                "snippet restores it, and so did the comparison with PyTorch."
            )
        for name, beams in SEARCHES.items():
            settings = {"num_beams": beams} | _settings(sampler)
            if beams not in self._searches:
                search = Search()
                try:
                    search.tokens = _generate(original, inputs, settings, search.record)
                except MemoryError:
                    raise
                except Exception as error:
                    self.notes.append(
                        f"The check '{name}' was left out, because the PyTorch model does not "
                        f"take it ({one_line(error)})."
                    )
                    continue
                self._searches[beams] = search
            try:
                if exact:
                    finding = same_tokens(model, inputs, settings, self._searches[beams], bound)
                else:
                    finding = _generates(model, inputs, settings, self._searches[beams])
            except MemoryError:
                raise
            except Exception as error:
                finding = Finding(None, one_line(error))
            yield judge(name, "tokens", [finding], bound)


def same_tokens(
    model: Any, inputs: Tensors, settings: dict[str, Any], reference: Search, bound: float
) -> Finding:
    """Whether `model` generates the reference's tokens, but for ties within rounding.

    When the tokens differ, it generates again and is steered: at each step its scores are compared
    with the reference's, then replaced by them. If every step agrees, only a tie split the two.
    """
    if torch.equal(_generate(model, inputs, settings), reference.tokens):
        return Finding(0.0)
    findings: list[Finding] = []

    def steer(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(findings) == len(reference.scores):
            return scores
        theirs = reference.scores[len(findings)]
        findings.append(compare(scores.cpu().numpy(), expect(theirs.numpy())))
        return theirs.to(scores.device, copy=True) if theirs.shape == scores.shape else scores

    steered = _generate(model, inputs, settings, steer)
    worst = max((np.inf if f.error is None else f.error for f in findings), default=np.inf)
    if worst <= bound and torch.equal(steered, reference.tokens):
        return Finding(worst, "A near-tie changed a token; the scores agree at every step.")
    return Finding(None, "they are not PyTorch's, and no tie explains it")


def _generates(model: Any, inputs: Tensors, settings: dict[str, Any], reference: Search) -> Finding:
    search = Search()
    tokens = _generate(model, inputs, settings, search.record)
    assert reference.tokens is not None
    # Minus infinity is how `generate` forbids a token.
    if any(scores.isnan().any() or scores.isposinf().any() for scores in search.scores):
        return Finding(None, "their scores overflow")
    if tokens.shape != reference.tokens.shape:
        shapes = tuple(tokens.shape), tuple(reference.tokens.shape)
        return Finding(None, "their shape is {}, not {}".format(*shapes))
    return UNJUDGED


def _generate(
    model: Any, inputs: Tensors, settings: dict[str, Any], on_scores: Callable | None = None
) -> torch.Tensor:
    tensors = {name: value.to(model.device) for name, value in as_torch(inputs).items()}
    processors = LogitsProcessorList([on_scores] if on_scores else [])
    with torch.no_grad():
        return model.generate(**tensors, **settings, logits_processor=processors).cpu()


def _prompts(sampler: Sampler) -> Tensors:
    """A padded batch."""
    form = sampler.form
    if form.source == "audio":
        return sampler.clips(2.2, 0.9)
    if form.source != "text":
        return sampler.media(2, seconds=0)
    room = (form.max_length or np.inf) - NEW_TOKENS * (form.decoder == "causal")
    lengths = [int(max(1, min(length, room))) for length in PROMPT_LENGTHS]
    if form.decoder == "cross":
        return sampler.text(mask_of(lengths))
    mask = mask_of(lengths, "left")
    return {"input_ids": sampler.decoder_vocabulary.fill(mask), "attention_mask": mask}


def _settings(sampler: Sampler) -> dict[str, Any]:
    """Everything else comes from each side's own generation config, which is thereby checked."""
    settings = PLAIN_SEARCH | {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    if sampler.subject.model.generation_config.pad_token_id is None:
        settings["pad_token_id"] = sampler.decoder_vocabulary.pad
    return settings


def _same_ids(source: Any, packaged: Any) -> Finding:
    ids = [t(PROSE, verbose=False)["input_ids"] for t in (deepcopy(source), packaged)]
    return Finding(0.0) if ids[0] == ids[1] else Finding(None, "the packaged tokenizer's differ")
