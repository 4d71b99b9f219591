"""The accuracy check's samples as inputs to the graphs: planned before the export, made after."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from onnxkiln_workers import samples as sample_files
from onnxkiln_workers.contract.accuracy import Bounds
from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.samples import SampleKind
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Scoring, Trial
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.exporters.bundle.masks import Padding, mask_of
from onnxkiln_workers.exporters.inputs.bounds import bounds_for, reading_of
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.examples import (
    MASK_EVERY,
    MAX_TOKENS,
    NEW_TOKENS,
    Example,
    Examples,
    split_samples,
)
from onnxkiln_workers.exporters.inputs.labels import concluded, read_labels
from onnxkiln_workers.exporters.inputs.media import prepared_audio, prepared_images
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.exporters.inputs.text import inputs_around

PROMPT_TOKENS = 24
BATCH, GENERATION_BATCH = 8, 32
# The probe runs once for each layer, so it is small. Its batches lie between these examples.
PROBE_TEXTS, PROBE_FILES, PROBE_TOKENS = (0, 1, 2, 4, 8), (0, 2), 32
# Calibration holds the input of every layer for each token of a batch.
CALIBRATION_BATCH_TOKENS = 512
# The service has held the request to its own limits, which this process does not know.
_NO_LIMITS = sample_files.SampleLimits(count=sys.maxsize, characters=sys.maxsize, bytes=sys.maxsize)
# What the decoder's calls are given, apart from the cache.
_DECODER_INPUTS = {
    *("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch"),
    *("encoder_hidden_states", "encoder_attention_mask"),
}
# Of these models, the task does not tell the inputs.
_NOT_BY_TASK = ("dummy", "text and image")


def cannot_judge(cause: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_TASK,
        f"The accuracy check {cause}, so it could not vouch for the result. Ask for fp32, without "
        "samples or accuracy bounds.",
    )


@dataclass(frozen=True)
class AccuracyPlan:
    examples: Examples
    bounds: Bounds
    calibrates: bool
    scoring: Scoring | None = None


def samples_of(request: OptimizeRequest, upload: Path | None) -> sample_files.Samples | None:
    if upload is not None:
        return sample_files.load(upload)
    if isinstance(request.samples, str):
        raise KilnError(ErrorCode.SAMPLES_NOT_FOUND, "The upload is missing. Send it again.")
    if request.samples is not None:
        return sample_files.from_request(request.samples, _NO_LIMITS)
    return None


def plan_accuracy(
    request: OptimizeRequest, source: SourceModel, upload: Path | None
) -> AccuracyPlan | None:
    """None if there is nothing to judge. Unsuitable samples or bounds are refused here."""
    if request.precision == "fp32" and not (upload or request.samples or request.accuracy):
        return None
    samples = samples_of(request, upload)
    sample_files.require_labels(request.accuracy, samples)
    bounds = bounds_for(source, request.precision, request.accuracy)
    calibrates = request.precision != "fp32"
    with _reading_samples():
        labelled = read_labels(source, samples)
        examples = split_samples(source, samples, labelled.truths, calibrates)
        _require_inputs(source, examples)
    truths = [example.truth for example in examples.judged]
    scoring, notes = concluded(labelled, truths, (request.accuracy or {}).get("max_score_drop"))
    examples = replace(examples, notes=[*notes, *examples.notes])
    return AccuracyPlan(examples, bounds, calibrates, scoring)


def prepare_accuracy(plan: AccuracyPlan, sampler: Sampler) -> AccuracySet:
    examples, batcher = plan.examples, Batcher(sampler, plan.examples.medium)
    with _reading_samples():
        return AccuracySet(
            reading_of(sampler.source),
            plan.bounds,
            _ways_to_run(batcher, examples.judged),
            _calibration(batcher, examples.calibration) if plan.calibrates else [],
            _probe(batcher, examples.calibration) if plan.calibrates else [],
            len(examples.judged),
            len(examples.calibration),
            "request" if examples.from_request else "built-in",
            sampler.signature.decoder,
            tuple(examples.notes),
            plan.scoring,
            examples.added,
        )


@contextmanager
def _reading_samples() -> Iterator[None]:
    try:
        yield
    except (KilnError, OSError, MemoryError):
        raise
    except Exception as error:
        raise cannot_judge(f"cannot give its samples to this model ({one_line(error)})") from error


def _require_inputs(source: SourceModel, examples: Examples) -> None:
    """Refuse now, and not after the export, a model with an input that no sample fills."""
    names = source.dummy_axes() if signature_of(source).reads in _NOT_BY_TASK else {}
    if len(names.get("input_ids", ())) > 2:
        raise cannot_judge("has no samples with several texts to choose from")
    Batcher(Sampler(source, names), examples.medium).inputs(examples.judged[:1])


def _ways_to_run(batcher: "Batcher", judged: list[Example]) -> list[list[Trial]]:
    decoder = batcher.sampler.signature.decoder
    if decoder == "cross":
        batches = _batches(judged, GENERATION_BATCH)
        return [[_with_truths(batcher.generating(batch), batch) for batch in batches]]
    if decoder is None:
        # Scored alone, as some models are trained without a mask, and padding harms them.
        alone = [_with_truths(batcher.reading(batch), batch) for batch in _batches(judged, 1)]
        return [[batcher.reading(batch) for batch in _batches(judged, BATCH)], alone]
    by_length = sorted(judged, key=lambda example: len(example.ids))
    trials = [batcher.reading(batch) for batch in _batches(by_length, BATCH)]
    if batcher.sampler.source.last_logits:
        trials = [trial.in_calls(range(1, MAX_TOKENS)) for trial in trials]
    return [[*trials, batcher.generating(judged[:GENERATION_BATCH])]]


def _with_truths(trial: Trial, examples: Sequence[Example]) -> Trial:
    truths = tuple(example.truth for example in examples)
    return replace(trial, truths=truths) if any(t is not None for t in truths) else trial


def _calibration(batcher: "Batcher", examples: list[Example]) -> list[Case]:
    """With a last step on the cache, so that both branches of a merged decoder run."""
    if batcher.sampler.signature.decoder == "cross":
        trials = [batcher.reading(batch) for batch in _batches(examples, GENERATION_BATCH)]
        return [case for trial in trials for case in _rows(trial)]
    # Texts of one length need no padding.
    alike = defaultdict(list)
    for example in examples:
        alike[len(example.ids), example.data].append(example)
    batches = (
        batch
        for (length, _), group in alike.items()
        for batch in _batches(group, CALIBRATION_BATCH_TOKENS // max(length, 1))
    )
    return [batcher.reading(batch).in_calls([-1]).case for batch in batches]


def _probe(batcher: "Batcher", examples: list[Example]) -> list[Trial]:
    examples = sorted(examples, key=lambda example: abs(len(example.ids) - PROBE_TOKENS))
    spans = pairwise(PROBE_FILES if examples[0].data else PROBE_TEXTS)
    trials = [batcher.reading(examples[start:end]) for start, end in spans if examples[start:end]]
    steps = range(4, MAX_TOKENS, 4)
    return [t.in_calls(steps) for t in trials] if batcher.sampler.source.last_logits else trials


def _batches(examples: Sequence[Example], size: int) -> Iterator[Sequence[Example]]:
    return (examples[start : start + size] for start in range(0, len(examples), size))


def _rows(trial: Trial) -> Iterator[Case]:
    """Each row of a generated batch by itself, without padding and up to its end."""
    case, decoding = trial.case, trial.case.decoding
    assert decoding is not None
    assert trial.scored is not None
    for row, length in enumerate(trial.scored.sum(1).tolist()):
        inputs = {name: value[row : row + 1] for name, value in case.inputs.items()}
        if "input_ids" in inputs and "attention_mask" in inputs:
            real = inputs["attention_mask"][0] == 1
            inputs = {name: v[:, real] if v.ndim == 2 else v for name, v in inputs.items()}
        ids, mask = decoding.ids[row : row + 1, :length], decoding.mask[row : row + 1, :length]
        ends = (length - 1, length) if length > 1 else (1,)
        yield replace(
            case, inputs=inputs, decoding=replace(decoding, ids=ids, mask=mask, ends=ends)
        )


@dataclass(frozen=True)
class Batcher:
    sampler: Sampler
    medium: SampleKind | None

    def reading(self, examples: Sequence[Example]) -> Trial:
        """The examples in one call. An encoder-decoder has to generate something to be read."""
        signature = self.sampler.signature
        if signature.decoder == "cross":
            return self.generating(examples).in_calls(())
        if signature.decoder == "causal":
            ids, mask = self._padded(examples, "left")
            return Trial(Case("samples", decoding=Decoding(ids, mask, (ids.shape[1],))), mask == 1)
        inputs, scored = self.inputs(examples)
        if self.sampler.source.task == "fill-mask":
            scored = self._hide_tokens(inputs, examples)
        return Trial(Case("samples", inputs), None if scored is None else scored == 1)

    def generating(self, examples: Sequence[Example]) -> Trial:
        """What the fp32 model generates greedily, fed to the decoder a token at a time."""
        signature = self.sampler.signature
        room = signature.max_decoder_length or PROMPT_TOKENS + NEW_TOKENS
        if signature.decoder == "causal":
            longest = min(PROMPT_TOKENS, room // 2)
            # Half a text: after a whole one, a model would often just stop.
            prompts = [Example(e.ids[: min(longest, len(e.ids) // 2 + 1)]) for e in examples]
            ids, mask = self._padded(prompts, "left")
            inputs, given = {}, {"input_ids": ids, "attention_mask": mask}
        else:
            inputs = given = self.inputs(examples)[0]
            mask = np.ones((len(examples), 1), np.int64)
        first = mask.shape[1]
        source, pad = self.sampler.source, self.sampler.decoder_vocabulary.pad
        ids = source.greedy_tokens(given, min(NEW_TOKENS, room // 2), pad)
        is_end = np.isin(ids, source.end_tokens)
        is_end[:, :first] = False
        ended = is_end.cumsum(1) > 0
        mask = np.pad(mask, [(0, 0), (0, ids.shape[1] - first)], constant_values=1)
        scored = (np.arange(ids.shape[1]) >= first - 1) & ~ended
        decoding = Decoding(ids, mask, tuple(range(first, ids.shape[1] + 1)))
        return Trial(Case("generated", inputs, decoding), scored, is_generated=True)

    def inputs(self, examples: Sequence[Example]) -> tuple[Tensors, np.ndarray | None]:
        """For the whole model or its encoder; and their mask, even if the graph takes none."""
        source, names = self.sampler.source, self.sampler.names
        files = [(example.name, example.data) for example in examples]
        inputs: Tensors = {}
        real = None
        if self.medium == "images":
            inputs = prepared_images(source, files)
            if "pixel_mask" in names:
                inputs["pixel_mask"] = np.ones_like(inputs["pixel_values"][:, 0], np.int64)
        elif self.medium == "audio":
            inputs = prepared_audio(source, files, {"attention_mask"})
            real = (inputs.get if "attention_mask" in names else inputs.pop)("attention_mask")
        if examples[0].ids:
            ids, mask = self._padded(examples, "right")
            real = None if self.medium else mask
            inputs |= inputs_around(source, ids, mask, names)
            if "token_type_ids" in inputs:
                inputs["token_type_ids"] = np.zeros_like(ids)
                for row, example in zip(inputs["token_type_ids"], examples, strict=True):
                    row[: len(example.types)] = example.types
        wanted = {name for name in names if not name.startswith("past_")}
        if self.sampler.signature.decoder:
            wanted -= _DECODER_INPUTS
            inputs.pop("position_ids", None)
        if missing := sorted(wanted - set(inputs)):
            raise cannot_judge(f"has no samples for this model's input {missing[0]}")
        return inputs, real

    def _padded(self, examples: Sequence[Example], side: Padding) -> tuple[np.ndarray, np.ndarray]:
        sampler = self.sampler
        vocabulary = sampler.decoder_vocabulary if side == "left" else sampler.source_vocabulary
        lengths = [len(example.ids) for example in examples]
        mask = mask_of(lengths, side) if side == "left" else sampler.text_mask(lengths)
        ids = np.full(mask.shape, vocabulary.pad, np.int64)
        ids[mask == 1] = np.concatenate([example.ids for example in examples])
        return ids, mask

    def _hide_tokens(self, inputs: Tensors, examples: Sequence[Example]) -> np.ndarray:
        lengths = np.array([len(example.ids) for example in examples])[:, None]
        places = np.arange(inputs["input_ids"].shape[1])
        # The first and the last token are usually special, and nobody asks for those.
        inner = places < np.maximum(lengths - 1, 2)
        hidden = (places % MASK_EVERY == np.minimum(lengths - 1, 1)) & inner
        token = getattr(self.sampler.source.tokenizer, "mask_token_id", None)
        if token is not None and token < self.sampler.source.config.vocab_size:
            inputs["input_ids"][hidden] = token
        return hidden
