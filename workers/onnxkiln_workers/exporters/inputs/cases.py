"""The parity cases of each kind of model. The export is traced at 2 x 16; none has that shape."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.exporters.bundle.masks import PADDING_WORDS, padding_mask
from onnxkiln_workers.exporters.inputs.media import audio_inputs, image_inputs
from onnxkiln_workers.exporters.inputs.signature import Form, form_of, part_config
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.text import (
    Part,
    Vocabulary,
    text_inputs,
    token_ids,
    vocabulary_of,
)
from onnxkiln_workers.exporters.optimum.dummy_inputs import dummy_inputs, onnx_config_of, parts_of

ENCODER_FILE = "encoder_model.onnx"
ONE_TOKEN = "one token"
BATCH, LENGTH, SINGLE_LENGTH = 3, 77, 33
# After the prefill: two steps of one token, then three tokens at once.
STEPS = (1, 1, 3)

# The longest case. Any model is run at this many tokens, if it takes them...
ALWAYS_AFFORDABLE = 1024
# ...and up to this many, or just past its sliding window, while time and memory allow.
LONGEST, LONGEST_FOR_A_WINDOW, PAST_THE_WINDOW = 2048, 4352, 64
MAX_PARAMETERS_X_TOKENS = 1e12  # about half a minute on two cores, for each runtime
MAX_LOGITS = 2.5e8  # 1 GB


@dataclass(frozen=True)
class Sampler:
    """Makes inputs for one model. `names` are its graphs' inputs."""

    subject: Subject
    names: Collection[str]

    @cached_property
    def form(self) -> Form:
        return form_of(self.subject)

    @cached_property
    def source_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.subject, "encoder")

    @cached_property
    def decoder_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.subject, "decoder")

    def text(self, mask: np.ndarray) -> Tensors:
        return text_inputs(self.subject, self.source_vocabulary, mask, self.names)

    def clips(self, *seconds: float) -> Tensors:
        return audio_inputs(self.subject, seconds, self.names)

    def media(self, batch: int, seconds: float) -> Tensors:
        """Inputs for a model, or an encoder, that does not read text."""
        if self.form.source == "image":
            return image_inputs(self.subject, batch)
        if self.form.source == "audio":
            return self.clips(*[seconds] * batch)
        encoder = onnx_config_of(self.subject).with_behavior("encoder")
        return dummy_inputs(self.subject, encoder, batch)

    def decoding(self, mask: np.ndarray, *ends: int) -> Decoding:
        return Decoding(self.decoder_vocabulary.fill(mask), mask, ends)

    def case(self, name: str, inputs: Tensors, *calls: int) -> Case:
        """For an encoder-decoder, `calls` are the numbers of tokens that its decoder is given."""
        if self.form.decoder != "cross":
            return Case(name, inputs)
        limit = self.form.max_decoder_length
        ends = [int(end) for end in np.cumsum(calls) if limit is None or end <= limit] or [1]
        mask = np.ones((len(next(iter(inputs.values()))), ends[-1]), np.int64)
        # An encoder's graph takes no decoder input, whatever its decoder's inputs are called.
        inputs = {name: value for name, value in inputs.items() if name != "position_ids"}
        return Case(name, inputs, self.decoding(mask, *ends), ENCODER_FILE)

    def dummy_cases(self, name: str, batch: int) -> list[Case]:
        """One for each graph of the export."""
        parts = parts_of(self.subject)
        return [
            Case(
                name if len(parts) == 1 else f"{name}, {file}",
                dummy_inputs(self.subject, config, batch),
                file=file,
                renamed=config.torch_to_onnx_input_map,
            )
            for file, (_, config) in parts.items()
        ]


def parity_cases(sampler: Sampler) -> list[Case]:
    form = sampler.form
    if form.decoder == "causal":
        return _causal_cases(sampler)
    if form.source == "text":
        return _text_cases(sampler)
    if form.source == "dummy" and form.decoder is None:
        return [c for n in (1, BATCH) for c in sampler.dummy_cases(f"dummy inputs, batch {n}", n)]

    longest = longest_length(sampler.subject, form.max_decoder_length) if form.decoder else 0
    cases = [
        sampler.case("batch 1", sampler.media(1, 2.3), 1, *STEPS),
        sampler.case(f"batch {BATCH}", sampler.media(BATCH, 1.7), 4, *STEPS),
    ]
    if form.source == "audio":
        cases += [
            sampler.case("clips of different lengths", sampler.clips(3.1, 0.6, 1.9), 2, 1),
            sampler.case("a long clip", sampler.clips(20), longest - 1, 1),
        ]
        if form.decoder is None:
            cases.append(sampler.case("a short clip", sampler.clips(0.1)))
    elif form.source == "image" and not hasattr(sampler.subject.config, "image_size"):
        cases.append(Case("an image of 96 x 160", image_inputs(sampler.subject, 1, (96, 160))))
    return cases


def case_notes(subject: Subject) -> list[str]:
    """What the cases leave out, for the report."""
    form = form_of(subject)
    reader: Part = "decoder" if form.decoder == "causal" else "encoder"
    notes = []
    if form.source == "dummy":
        notes.append(
            f"This model has no samples of its own for the task {subject.task}: it was checked "
            "and timed on Optimum's dummy inputs."
        )
    elif form.source == "text" and subject.tokenizer is None:
        notes.append("The model has no tokenizer: it was checked and timed on generated token ids.")
    elif form.source == "text" and not token_ids(subject, reader):
        notes.append(
            "The tokenizer does not turn plain text into ids in the model's vocabulary: the model "
            "was checked and timed on generated token ids."
        )
    elif form.source != "text" and subject.processor is None:
        notes.append("The model has no processor: it was checked and timed on generated tensors.")
    if form.source == "text":
        longest = longest_length(subject, form.max_length, form.window)
        if form.max_length is None:
            notes.append(f"The model sets no maximum length; parity was checked up to {longest}.")
        elif longest < form.max_length:
            notes.append(
                f"Parity was checked up to {longest} tokens, of the model's {form.max_length}."
            )
        if form.window and longest <= form.window < (form.max_length or np.inf):
            notes.append(f"No parity case reaches past the sliding window of {form.window} tokens.")
    return notes


def longest_length(subject: Subject, limit: int | None, window: int | None = None) -> int:
    affordable = MAX_PARAMETERS_X_TOKENS / sum(p.numel() for p in subject.model.parameters())
    if subject.task in ("fill-mask", "text-generation", "text2text-generation"):
        affordable = min(affordable, MAX_LOGITS / part_config(subject.config, "decoder").vocab_size)
    length = max(ALWAYS_AFFORDABLE, min(LONGEST if limit else 0, int(affordable)))
    if window and window + PAST_THE_WINDOW <= min(LONGEST_FOR_A_WINDOW, affordable):
        length = max(length, window + PAST_THE_WINDOW)
    return min(length, limit or length)


def _text_cases(sampler: Sampler) -> list[Case]:
    form = sampler.form
    longest = longest_length(sampler.subject, form.max_length, form.window)
    single, length = min(SINGLE_LENGTH, longest), min(LENGTH, longest)

    def unpadded(tokens: int) -> Tensors:
        return sampler.text(padding_mask(1, tokens, "none"))

    cases = [
        sampler.case(ONE_TOKEN, unpadded(1), 1, 1),
        sampler.case(f"1 x {single}", unpadded(single), 1, *STEPS),
    ]
    for index, (padding, words) in enumerate(PADDING_WORDS.items()):
        inputs = sampler.text(padding_mask(BATCH, length, padding))
        cases.append(sampler.case(f"{BATCH} x {length}, {words}", inputs, 1 + 3 * index, *STEPS))
    decoded = longest_length(sampler.subject, form.max_decoder_length) if form.decoder else 0
    return [*cases, sampler.case(f"1 x {longest}", unpadded(longest), decoded - 1, 1)]


def _causal_cases(sampler: Sampler) -> list[Case]:
    longest = longest_length(sampler.subject, sampler.form.max_length, sampler.form.window)
    room = max(1, longest - sum(STEPS))
    single, length = min(SINGLE_LENGTH, room), min(LENGTH, room)

    def case(name: str, prompt: np.ndarray, steps: tuple[int, ...], hole: bool = False) -> Case:
        mask = np.pad(prompt, [(0, 0), (0, sum(steps))], constant_values=1)
        if hole:
            mask[-1, -2] = 0  # among the tokens that arrive together
        ends = np.cumsum((prompt.shape[1], *steps)).tolist()
        return Case(name, decoding=sampler.decoding(mask, *ends))

    return [
        case(ONE_TOKEN, padding_mask(1, 1, "none"), (1, 1)),
        case(f"1 x {single}", padding_mask(1, single, "none"), STEPS),
        *(
            case(
                f"{BATCH} x {length}, {words}",
                padding_mask(BATCH, length, padding),
                STEPS,
                hole=padding == "holes",
            )
            for padding, words in PADDING_WORDS.items()
        ),
        case(f"1 x {longest}", padding_mask(1, longest - 1, "none"), (1,)),
    ]
