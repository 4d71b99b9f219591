"""The parity cases of each kind of model. The export is traced at 2 x 16; none has that shape."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.cases import Case, Decoding
from onnxkiln_workers.exporters.bundle.manifest import Graph, Input
from onnxkiln_workers.exporters.bundle.masks import PADDING_WORDS, mask_of, padding_mask
from onnxkiln_workers.exporters.inputs.emitted import emitted_inputs
from onnxkiln_workers.exporters.inputs.generator import BATCH, PADDED, SHORTEST, SINGLE, Shape
from onnxkiln_workers.exporters.inputs.media import (
    at_image_size,
    audio_inputs,
    image_inputs,
    ragged_images,
    uneven_images,
)
from onnxkiln_workers.exporters.inputs.signature import Signature, part_config, signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.exporters.inputs.text import (
    Part,
    Vocabulary,
    text_inputs,
    token_ids,
    vocabulary_of,
)

ONE_TOKEN = "one token"
RAGGED_CLIPS, RAGGED_SECONDS = "clips of different lengths", (3.1, 0.6, 1.9)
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

    source: SourceModel
    names: Collection[str]
    # Once they are exported: they may take fewer sizes than the model.
    graphs: tuple[Graph, ...] = ()

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return {each.name: each for graph in self.graphs[:1] for each in graph.inputs}

    @cached_property
    def signature(self) -> Signature:
        signature, ids = signature_of(self.source), self.inputs.get("input_ids")
        return replace(signature, max_length=ids.longest) if ids and ids.longest else signature

    @cached_property
    def image_size(self) -> tuple[int, int] | None:
        """Where the graph takes no other."""
        match self.inputs.get("pixel_values"):
            case Input(dims=(_, _, int(height), int(width))):
                return height, width
        return None

    @cached_property
    def source_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.source, "encoder")

    @cached_property
    def decoder_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.source, "decoder")

    def text(self, mask: np.ndarray) -> Tensors:
        return text_inputs(self.source, self.source_vocabulary, mask, self.names)

    def clips(self, *seconds: float) -> Tensors:
        return audio_inputs(self.source, seconds, self.names)

    def images(self, batch: int) -> Tensors:
        return self._fitted(image_inputs(self.source, batch))

    def text_mask(self, lengths: Sequence[int]) -> np.ndarray:
        """Padded on the right: to the full length, for a tower that reads its padding."""
        is_full = self.source.has_towers and self.source.reads_padding
        room = (self.signature.max_length or 0) - max(lengths) if is_full else 0
        return np.pad(mask_of(lengths), [(0, 0), (0, max(0, room))])

    def media(self, batch: int, seconds: float) -> Tensors:
        """Inputs for a model, or an encoder, that does not read text."""
        if self.signature.reads == "image":
            return image_inputs(self.source, batch)
        if self.signature.reads == "audio":
            return self.clips(*[seconds] * batch)
        return self._fitted(self.source.dummy_encoder_inputs(batch))

    def dummy_cases(self, name: str, batch: int) -> list[Case]:
        cases = self.source.dummy_cases(name, batch)
        return [replace(case, inputs=self._fitted(case.inputs)) for case in cases]

    def _fitted(self, inputs: Tensors) -> Tensors:
        return at_image_size(inputs, self.image_size) if self.image_size else inputs

    def decoding(self, mask: np.ndarray, *ends: int) -> Decoding:
        return Decoding(self.decoder_vocabulary.fill(mask), mask, ends)

    def case(self, name: str, inputs: Tensors, *calls: int) -> Case:
        """For an encoder-decoder, `calls` are the numbers of tokens that its decoder is given."""
        if self.signature.decoder != "cross":
            return Case(name, inputs)
        limit = self.signature.max_decoder_length
        ends = [int(end) for end in np.cumsum(calls) if limit is None or end <= limit] or [1]
        mask = np.ones((len(next(iter(inputs.values()))), ends[-1]), np.int64)
        # An encoder's graph takes no decoder input, whatever its decoder's inputs are called.
        inputs = {name: value for name, value in inputs.items() if name != "position_ids"}
        return Case(name, inputs, self.decoding(mask, *ends))


def parity_cases(sampler: Sampler, switches: Collection[int] = ()) -> list[Case]:
    """`switches` are the lengths past which the model computes otherwise."""
    cases = [*_usual_cases(sampler), *_ragged_cases(sampler)]
    if optional := {name for name, each in sampler.inputs.items() if each.has_default}:
        # The last batch that has a mask with padding, if any has.
        padded = max(reversed(cases), key=_is_padded)
        inputs = {name: value for name, value in padded.inputs.items() if name not in optional}
        cases.append(replace(padded, name=f"without {', '.join(sorted(optional))}", inputs=inputs))
    return cases + [case for each in sorted(switches) for case in switch_cases(sampler, each)]


def switch_cases(sampler: Sampler, switch: int) -> list[Case]:
    """At that length and just past it; for a decoder, also across it on the cache."""
    masks = [padding_mask(1, length, "none") for length in (switch, switch + 1)]
    if sampler.signature.decoder != "causal":
        return [sampler.case(f"1 x {mask.shape[1]}", sampler.text(mask), 1) for mask in masks]
    across = sampler.decoding(masks[1], switch - 1, switch, switch + 1)
    return [
        Case(f"across {switch} tokens", decoding=across),
        Case(f"past {switch} tokens", decoding=sampler.decoding(masks[1], switch + 1)),
    ]


def _is_padded(case: Case) -> bool:
    return any(name.endswith("mask") and not np.all(v) for name, v in case.inputs.items())


def _ragged_cases(sampler: Sampler) -> list[Case]:
    """The processor's own padding and mask, where the usual cases have none."""
    source, signature = sampler.source, sampler.signature
    emitted = emitted_inputs(source)
    if signature.decoder or len(sampler.graphs) != 1 or source.accepts("input_ids"):
        return []
    if "pixel_mask" in emitted and not sampler.image_size:
        name, inputs = "images of different sizes", ragged_images(source)
    elif "attention_mask" in emitted and signature.reads == "dummy":
        name, inputs = RAGGED_CLIPS, sampler.clips(*RAGGED_SECONDS)
    else:
        return []
    return [Case(name, inputs, file=sampler.graphs[0].file)]


def _usual_cases(sampler: Sampler) -> list[Case]:
    signature = sampler.signature
    if signature.decoder == "causal":
        return _causal_cases(sampler)
    if signature.reads == "text":
        return _text_cases(sampler)
    if signature.reads == "text and image":
        return _tower_cases(sampler)
    if signature.reads == "dummy" and signature.decoder is None:
        return [c for n in (1, BATCH) for c in sampler.dummy_cases(f"dummy inputs, batch {n}", n)]

    longest = (
        longest_length(sampler.source, signature.max_decoder_length) if signature.decoder else 0
    )
    cases = [
        sampler.case("batch 1", sampler.media(1, 2.3), 1, *STEPS),
        sampler.case(f"batch {BATCH}", sampler.media(BATCH, 1.7), 4, *STEPS),
    ]
    if signature.reads == "audio":
        cases += [
            sampler.case(RAGGED_CLIPS, sampler.clips(*RAGGED_SECONDS), 2, 1),
            sampler.case("a long clip", sampler.clips(20), longest - 1, 1),
        ]
        if signature.decoder is None:
            cases.append(sampler.case("a short clip", sampler.clips(0.1)))
    elif signature.reads == "image" and not (
        sampler.image_size
        or hasattr(sampler.source.config, "image_size")
        or sampler.source.accepts("spatial_shapes")
    ):
        cases.append(Case("an image of 96 x 160", image_inputs(sampler.source, 1, (96, 160))))
    return cases


def case_notes(source: SourceModel, signature: Signature | None = None) -> list[str]:
    """What the cases leave out, for the report."""
    signature = signature or signature_of(source)
    reader: Part = "decoder" if signature.decoder == "causal" else "encoder"
    notes, has_text = [], signature.reads in ("text", "text and image")
    if signature.reads == "dummy":
        notes.append(
            f"This model has no samples of its own for the task {source.task}: it was checked "
            "and timed on generated inputs."
        )
    elif has_text and source.tokenizer is None:
        notes.append("The model has no tokenizer: it was checked and timed on generated token ids.")
    elif has_text and not token_ids(source, reader):
        notes.append(
            "The tokenizer does not turn plain text into ids in the model's vocabulary: the model "
            "was checked and timed on generated token ids."
        )
    if signature.reads not in ("text", "dummy") and source.processor is None:
        notes.append("The model has no processor: it was checked and timed on generated tensors.")
    if signature.reads == "text":
        longest = longest_length(source, signature.max_length, signature.window)
        if signature.max_length is None:
            notes.append(f"The model sets no maximum length; parity was checked up to {longest}.")
        elif longest < signature.max_length:
            notes.append(
                f"Parity was checked up to {longest} tokens, of the model's {signature.max_length}."
            )
        if window := unreached_window(source, signature):
            notes.append(f"No parity case reaches past the sliding window of {window} tokens.")
    return notes


def unreached_window(source: SourceModel, signature: Signature) -> int | None:
    window = signature.window
    longest = longest_length(source, signature.max_length, window) if window else 0
    return window if window and longest <= window < (signature.max_length or np.inf) else None


def longest_reach(source: SourceModel) -> int:
    """The longest text that is worth its cost, where something changes at that length."""
    return max(ALWAYS_AFFORDABLE, min(LONGEST_FOR_A_WINDOW, int(_affordable(source))))


def _affordable(source: SourceModel) -> float:
    affordable = MAX_PARAMETERS_X_TOKENS / source.parameters
    if source.task in ("fill-mask", "text-generation", "text2text-generation"):
        affordable = min(affordable, MAX_LOGITS / part_config(source.config, "decoder").vocab_size)
    return affordable


def longest_length(source: SourceModel, limit: int | None, window: int | None = None) -> int:
    affordable = _affordable(source)
    length = max(ALWAYS_AFFORDABLE, min(LONGEST if limit else 0, int(affordable)))
    if window and window + PAST_THE_WINDOW <= min(LONGEST_FOR_A_WINDOW, affordable):
        length = max(length, window + PAST_THE_WINDOW)
    return min(length, limit or length)


def _named_masks(room: int) -> Iterator[tuple[Shape, str, np.ndarray]]:
    for shape in (SHORTEST, SINGLE, *PADDED):
        length = min(shape.length, room)
        words = f", {PADDING_WORDS[shape.padding]}" if shape in PADDED else ""
        name = ONE_TOKEN if shape is SHORTEST else f"{shape.batch} x {length}{words}"
        yield shape, name, padding_mask(shape.batch, length, shape.padding)


def _text_cases(sampler: Sampler) -> list[Case]:
    signature, source, cases = sampler.signature, sampler.source, []
    longest = longest_length(source, signature.max_length, signature.window)
    for shape, name, mask in _named_masks(longest):
        prefill = 1 + 3 * PADDED.index(shape) if shape in PADDED else 1
        steps = (1,) if shape is SHORTEST else STEPS
        cases.append(sampler.case(name, sampler.text(mask), prefill, *steps))
    decoded = longest_length(source, signature.max_decoder_length) if signature.decoder else 0
    inputs = sampler.text(padding_mask(1, longest, "none"))
    return [*cases, sampler.case(f"1 x {longest}", inputs, decoded - 1, 1)]


def _tower_cases(sampler: Sampler) -> list[Case]:
    """The counts of texts and of images differ, so that a graph which ties them fails."""
    source = sampler.source
    longest = longest_length(source, sampler.signature.max_length)
    short = [min(length, longest) for length in (21, 5, 12)]
    batches = {
        "1 text, 1 image": (mask_of(short[2:]), sampler.images(1)),
        "3 padded texts, 2 images": (sampler.text_mask(short), sampler.images(2)),
        f"2 texts of up to {longest} tokens, 3 images": (
            mask_of([longest, short[1]]),
            sampler.images(BATCH),
        ),
    }
    if source.accepts("spatial_shapes") and source.processor is not None:
        name = "1 text, images of different proportions"
        batches[name] = sampler.text_mask(short[:1]), uneven_images(source)
    return [
        Case(name, sampler.text(mask) | images, file="model.onnx")
        for name, (mask, images) in batches.items()
    ]


def _causal_cases(sampler: Sampler) -> list[Case]:
    longest = longest_length(sampler.source, sampler.signature.max_length, sampler.signature.window)

    def case(name: str, prompt: np.ndarray, steps: tuple[int, ...], hole: bool = False) -> Case:
        mask = np.pad(prompt, [(0, 0), (0, sum(steps))], constant_values=1)
        if hole:
            mask[-1, -2] = 0  # among the tokens that arrive together
        ends = np.cumsum((prompt.shape[1], *steps)).tolist()
        return Case(name, decoding=sampler.decoding(mask, *ends))

    cases = [
        case(name, mask, (1, 1) if shape is SHORTEST else STEPS, shape.padding == "holes")
        for shape, name, mask in _named_masks(max(1, longest - sum(STEPS)))
    ]
    return [*cases, case(f"1 x {longest}", padding_mask(1, longest - 1, "none"), (1,))]
