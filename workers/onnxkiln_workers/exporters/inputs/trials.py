"""Examples as inputs to the graphs, each batch with the positions that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.samples import SampleKind
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.exporters.bundle.masks import Padding, mask_of
from onnxkiln_workers.exporters.inputs.cases import ENCODER_FILE, Sampler
from onnxkiln_workers.exporters.inputs.examples import MASK_EVERY, NEW_TOKENS, Example
from onnxkiln_workers.exporters.inputs.media import prepared_audio, prepared_images
from onnxkiln_workers.exporters.inputs.text import inputs_around
from onnxkiln_workers.exporters.optimum.reference import as_torch
from onnxkiln_workers.exporters.optimum.snippet import PLAIN_SEARCH

PROMPT_TOKENS = 24
# What the decoder's calls are given, apart from the cache.
_DECODER_INPUTS = {
    *("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch"),
    *("encoder_hidden_states", "encoder_attention_mask"),
}


def cannot_judge(cause: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_TASK,
        f"The accuracy check {cause}, so it could not vouch for the result. Ask for fp32, without "
        "samples or accuracy bounds.",
    )


@dataclass(frozen=True)
class Trial:
    case: Case
    # (rows, positions of the input); None where all of every output counts.
    scored: np.ndarray | None
    # Whether the scored tokens are the fp32 model's own continuation.
    is_generated: bool = False

    def in_calls(self, ends: Sequence[int]) -> "Trial":
        """The same tokens, given to the decoder in calls that end here; negative from the end."""
        if (decoding := self.case.decoding) is None:
            return self
        length = decoding.ids.shape[1]
        stops = {end if end > 0 else length + end for end in ends}
        cut = replace(decoding, ends=(*sorted(stops & set(range(1, length))), length))
        return replace(self, case=replace(self.case, decoding=cut))


@dataclass(frozen=True)
class Batcher:
    sampler: Sampler
    medium: SampleKind | None

    def reading(self, examples: Sequence[Example]) -> Trial:
        """The examples in one call. An encoder-decoder has to generate something to be read."""
        form = self.sampler.form
        if form.decoder == "cross":
            return self.generating(examples).in_calls(())
        if form.decoder == "causal":
            ids, mask = self._padded(examples, "left")
            return Trial(Case("samples", decoding=Decoding(ids, mask, (ids.shape[1],))), mask == 1)
        inputs, scored = self.inputs(examples)
        if self.sampler.subject.task == "fill-mask":
            scored = self._hide_tokens(inputs, examples)
        return Trial(Case("samples", inputs), None if scored is None else scored == 1)

    def generating(self, examples: Sequence[Example]) -> Trial:
        """What the fp32 model generates greedily, fed to the decoder a token at a time."""
        form = self.sampler.form
        room = form.max_decoder_length or PROMPT_TOKENS + NEW_TOKENS
        if form.decoder == "causal":
            longest = min(PROMPT_TOKENS, room // 2)
            # Half a text: after a whole one, a model would often just stop.
            prompts = [Example(e.ids[: min(longest, len(e.ids) // 2 + 1)]) for e in examples]
            ids, mask = self._padded(prompts, "left")
            inputs, given = {}, {"input_ids": ids, "attention_mask": mask}
        else:
            inputs = given = self.inputs(examples)[0]
            mask = np.ones((len(examples), 1), np.int64)
        first = mask.shape[1]
        ids, ended = self._generate(given, min(NEW_TOKENS, room // 2), first)
        mask = np.pad(mask, [(0, 0), (0, ids.shape[1] - first)], constant_values=1)
        scored = (np.arange(ids.shape[1]) >= first - 1) & ~ended
        decoding = Decoding(ids, mask, tuple(range(first, ids.shape[1] + 1)))
        return Trial(Case("generated", inputs, decoding, ENCODER_FILE), scored, is_generated=True)

    def _generate(self, inputs: Tensors, count: int, first: int) -> tuple[np.ndarray, np.ndarray]:
        """The decoder's input at the last step, and where each row had already ended."""
        model, steps = self.sampler.subject.model, []

        def record(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            steps.append(ids.numpy().copy())  # Some models cut their prompt from what they return.
            return scores

        settings: dict[str, Any] = PLAIN_SEARCH | {"num_beams": 1, "max_new_tokens": count}
        if model.generation_config.pad_token_id is None:
            settings["pad_token_id"] = self.sampler.decoder_vocabulary.pad
        with torch.no_grad():
            model.generate(
                **as_torch(inputs), **settings, logits_processor=LogitsProcessorList([record])
            )
        ids = max(steps, key=np.shape)
        is_end = np.isin(ids, np.ravel(model.generation_config.eos_token_id))
        is_end[:, :first] = False
        return ids, is_end.cumsum(1) > 0

    def inputs(self, examples: Sequence[Example]) -> tuple[Tensors, np.ndarray | None]:
        """For the whole model or its encoder; and their mask, even if the graph takes none."""
        subject, names = self.sampler.subject, self.sampler.names
        files = [(example.name, example.data) for example in examples]
        inputs: Tensors = {}
        real = None
        if self.medium == "images":
            inputs = prepared_images(subject, files)
            if "pixel_mask" in names:
                inputs["pixel_mask"] = np.ones_like(inputs["pixel_values"][:, 0], np.int64)
        elif self.medium == "audio":
            inputs = prepared_audio(subject, files, {"attention_mask"})
            real = (inputs.get if "attention_mask" in names else inputs.pop)("attention_mask")
        if examples[0].ids:
            ids, mask = self._padded(examples, "right")
            real = None if self.medium else mask
            inputs |= inputs_around(subject, ids, mask, names)
            if "token_type_ids" in inputs:
                inputs["token_type_ids"] = np.zeros_like(ids)
                for row, example in zip(inputs["token_type_ids"], examples, strict=True):
                    row[: len(example.types)] = example.types
        wanted = {name for name in names if not name.startswith("past_key_values.")}
        if self.sampler.form.decoder:
            wanted -= _DECODER_INPUTS
            inputs.pop("position_ids", None)
        if missing := sorted(wanted - set(inputs)):
            raise cannot_judge(f"has no samples for this model's input {missing[0]}")
        return inputs, real

    def _padded(self, examples: Sequence[Example], side: Padding) -> tuple[np.ndarray, np.ndarray]:
        sampler = self.sampler
        vocabulary = sampler.decoder_vocabulary if side == "left" else sampler.source_vocabulary
        mask = mask_of([len(example.ids) for example in examples], side)
        ids = np.full(mask.shape, vocabulary.pad, np.int64)
        ids[mask == 1] = np.concatenate([example.ids for example in examples])
        return ids, mask

    def _hide_tokens(self, inputs: Tensors, examples: Sequence[Example]) -> np.ndarray:
        lengths = np.array([len(example.ids) for example in examples])[:, None]
        places = np.arange(inputs["input_ids"].shape[1])
        # The first and the last token are usually special, and nobody asks for those.
        inner = places < np.maximum(lengths - 1, 2)
        hidden = (places % MASK_EVERY == np.minimum(lengths - 1, 1)) & inner
        token = getattr(self.sampler.subject.tokenizer, "mask_token_id", None)
        if token is not None and token < self.sampler.subject.config.vocab_size:
            inputs["input_ids"][hidden] = token
        return hidden
