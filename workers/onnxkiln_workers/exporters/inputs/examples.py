"""Samples as the model reads them, split into those that calibrate and those that judge."""

import random
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, repeat

import numpy as np

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.samples import SampleKind
from onnxkiln_workers.exporters.bundle.accuracy import Truth
from onnxkiln_workers.exporters.bundle.masks import mask_of
from onnxkiln_workers.exporters.inputs.bounds import reading_of
from onnxkiln_workers.exporters.inputs.signature import Signature, part_config, signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.exporters.inputs.text import Part, token_ids, vocabulary_of
from onnxkiln_workers.samples import Samples, built_in

MAX_TOKENS = 256  # of one text
# Past these, calibration learns no more, and a metric's noise is well below its bound's margin.
CALIBRATION_TOKENS, CALIBRATION_FILES = 8192, 16
JUDGED_TEXTS, JUDGED_FILES, JUDGED_GENERATIONS = 1024, 128, 128
CALIBRATION_SHARE = 0.4
# With fewer of the user's samples, all of them judge, and the built-in ones calibrate.
MIN_TO_SPLIT = 50
# The reference's logits, or its vectors for each token, are kept on disk: 1.2 GB.
MAX_VALUES = 3e8
MASK_EVERY = 5  # of a fill-mask model's tokens; it is scored on these alone
NEW_TOKENS = 24
_WORDS: dict[SampleKind, str] = {
    "text": "texts",
    "pairs": "pairs of texts",
    "images": "images",
    "audio": "audio clips",
    "tensors": "tensors, which only an ONNX file takes",
}


@dataclass(frozen=True)
class Example:
    """Two are equal if the model cannot tell them apart."""

    ids: tuple[int, ...] = ()
    types: tuple[int, ...] = ()
    data: bytes = field(default=b"", repr=False)
    name: str = field(default="", compare=False)
    truth: Truth | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Examples:
    calibration: list[Example]
    judged: list[Example]
    medium: SampleKind | None  # of `Example.data`
    from_request: bool
    notes: list[str]
    # Of `calibration`: the built-in ones that joined the request's.
    added: int = 0


def split_samples(
    source: SourceModel,
    samples: Samples | None,
    truths: Sequence[Truth | None] = (),
    calibrates: bool = True,
) -> Examples:
    """Samples that have one of `truths` are judged before others, and calibrate after them.

    Where nothing `calibrates`, the same ones are judged, so that the figures of two jobs compare.
    """
    signature, (text, medium) = signature_of(source), _kinds_read(source)
    if samples is not None and ("text" if samples.texts else samples.kind) not in (
        text and "text",
        medium,
    ):
        wanted = " or ".join(_WORDS[kind] for kind in (text, medium) if kind)
        raise KilnError(
            ErrorCode.INVALID_SAMPLES,
            f"The samples are {_WORDS[samples.kind]}, and this model reads {wanted}. "
            "Give those, or leave the samples out.",
        )
    reader: Part = "decoder" if signature.decoder == "causal" else "encoder"
    has_tokenizer = bool(text and token_ids(source, reader))
    if samples is not None and samples.texts and not has_tokenizer:
        raise KilnError(
            ErrorCode.INVALID_SAMPLES,
            "The model has no tokenizer that turns plain text into ids in its vocabulary, so it "
            "cannot read the samples. Save one with the model, or leave the samples out.",
        )

    if samples is not None and samples.texts and reading_of(source).kind == "vectors":
        # An embedder reads each text of a pair by itself.
        samples = Samples("text", tuple((each,) for sample in samples.texts for each in sample))

    def distinct(given: Samples, truths: Sequence[Truth | None] = ()) -> list[Example]:
        read: Sequence[Example | None]
        if given.files:
            read = [Example(data=data, name=name) for name, data in given.files]
        else:
            read = (_tokenized if has_tokenizer else _generated)(source, signature, reader, given)
        known: dict[Example, Truth | None] = {}
        for example, truth in zip(read, chain(truths, repeat(None)), strict=False):
            if example and known.get(example) is None:
                known[example] = truth
        examples = [replace(example, truth=truth) for example, truth in known.items()]
        random.Random(0).shuffle(examples)
        return examples

    # The kind that is counted. A model that reads two gets the other from the built-in set.
    kind = (text if samples is not None and samples.texts else medium) or text or "text"
    shipped = distinct(built_in(kind))
    own = shipped if samples is None else distinct(samples, truths)
    if not own:
        raise KilnError(
            ErrorCode.INVALID_SAMPLES,
            "No sample gives tokens that the model has embeddings for. Give other texts.",
        )
    taken = set(own)
    spare = [example for example in shipped if example not in taken]
    calibration, rest = (
        _split(own, signature) if len(own) >= MIN_TO_SPLIT or not spare else ([], own)
    )
    held_back = len(calibration)
    calibration += spare
    rest.sort(key=lambda example: example.truth is None)
    if text and medium:
        others = _split(distinct(built_in(text if kind == medium else medium)), signature)
        calibration, rest = map(_joined, (calibration, rest), others)
    calibration, judged = (
        _for_calibration(calibration, signature) if calibrates else [],
        _for_judging(rest, source, signature),
    )

    notes, added = [], max(0, len(calibration) - held_back)
    if samples is None:
        made_of = "samples" if has_tokenizer or not text else "token ids, for want of a tokenizer"
        notes.append(
            f"Accuracy was judged on {len(judged)} built-in {made_of}. Your own data judges "
            "better: give it as samples."
        )
    else:
        fate = "calibrated" if calibrates else "were held back, as for a lower precision"
        notes += _notes(len(samples), len(own), len(rest), len(judged), fate)
        if added:
            notes.append(_added_note(added, held_back))
    return Examples(calibration, judged, medium, samples is not None, notes, added)


def _split(examples: list[Example], signature: Signature) -> tuple[list[Example], list[Example]]:
    examples = sorted(examples, key=lambda example: example.truth is not None)
    calibration = _for_calibration(examples[: int(len(examples) * CALIBRATION_SHARE)], signature)
    return calibration, examples[len(calibration) :]


def _joined(examples: list[Example], others: list[Example]) -> list[Example]:
    """Each text with a file, or each file with a text. Each side is judged by itself."""
    pairs = (sorted(pair, key=lambda e: bool(e.ids)) for pair in zip(examples, cycle(others)))
    return [replace(file, ids=words.ids, types=words.types) for file, words in pairs]


def _notes(given: int, usable: int, held_out: int, judged: int, fate: str) -> Iterator[str]:
    fates = {
        "repeated another or gave no tokens that the model knows": given - usable,
        fate: usable - held_out,
        "were past what the check holds": held_out - judged,
    }
    if others := [f"{count} {what}" for what, count in fates.items() if count]:
        yield f"Of the {given} samples, {judged} were judged; {'; '.join(others)}."
    if judged == held_out < MIN_TO_SPLIT:
        samples = "1 sample" if judged == 1 else f"{judged} samples"
        yield f"Accuracy was judged on only {samples}. More would judge better."


def _added_note(added: int, own: int) -> str:
    if own:
        return (
            f"Calibration had room for more than those {own}, so {added} built-in samples joined."
        )
    return f"With under {MIN_TO_SPLIT} samples, none calibrates: {added} built-in ones did."


def _kinds_read(source: SourceModel) -> tuple[SampleKind | None, SampleKind | None]:
    """The built-in kind of text, and of file, that the model reads."""
    config = source.config
    reads = signature_of(source).reads
    if reads != "text" and any(source.accepts(n) for n in ("input_values", "input_features")):
        return None, "audio"
    labels = {str(label).lower() for label in config.id2label.values()}
    compares = source.task == "text-classification" and (len(labels) == 1 or "entailment" in labels)
    text: SampleKind = "pairs" if compares or source.task == "question-answering" else "text"
    if reads != "text" and source.accepts("pixel_values"):
        return text if source.accepts("input_ids") else None, "images"
    return text, None


def _longest(signature: Signature, source: SourceModel) -> int:
    limit = signature.max_length or getattr(
        part_config(source.config, "encoder"), "n_positions", None
    )
    return min(MAX_TOKENS, limit or MAX_TOKENS)


def _tokenized(
    source: SourceModel, signature: Signature, reader: Part, samples: Samples
) -> list[Example | None]:
    assert source.tokenizer is not None
    # A call changes a fast tokenizer's truncation, which the usage check compares.
    tokenizer = deepcopy(source.tokenizer)
    columns = [list(column) for column in zip(*samples.texts, strict=True)]
    encoded = tokenizer(*columns, truncation=True, max_length=_longest(signature, source))
    types = encoded.get("token_type_ids") or [()] * len(samples)
    if (getattr(source.config, "type_vocab_size", None) or 0) < 2:
        types = [()] * len(samples)
    size = part_config(source.config, reader).vocab_size
    rows = zip(encoded["input_ids"], types, strict=True)
    # A tokenizer may hold added tokens for which the model has no embedding.
    return [
        Example(tuple(ids), tuple(kinds)) if ids and max(ids) < size else None
        for ids, kinds in rows
    ]


def _generated(
    source: SourceModel, signature: Signature, reader: Part, samples: Samples
) -> list[Example]:
    """Ids in rows about as long as the texts."""
    words = [sum(len(text.split()) for text in sample) for sample in samples.texts]
    mask = mask_of(np.clip(words, 4, _longest(signature, source)).tolist())
    ids = vocabulary_of(source, reader).fill(mask)
    return [Example(tuple(row[real == 1].tolist())) for row, real in zip(ids, mask, strict=True)]


def _for_calibration(examples: list[Example], signature: Signature) -> list[Example]:
    if any(example.data for example in examples):
        return examples[:CALIBRATION_FILES]
    chosen = _within(examples, CALIBRATION_TOKENS)
    return chosen[:JUDGED_GENERATIONS] if signature.decoder == "cross" else chosen


def _for_judging(
    examples: list[Example], source: SourceModel, signature: Signature
) -> list[Example]:
    examples = examples[: JUDGED_FILES if examples[0].data else JUDGED_TEXTS]
    answer, config = reading_of(source).kind, part_config(source.config, "decoder")
    # A model that does not generate answers twice: alone, and in a batch.
    if answer == "vectors" and not source.embeds_sentences:
        return _within(examples, int(MAX_VALUES / 2 / getattr(config, "hidden_size", 1)))
    if answer in ("vectors", "labels"):
        return examples
    positions = int(MAX_VALUES / config.vocab_size)
    if signature.decoder == "cross":
        return examples[: min(JUDGED_GENERATIONS, positions // NEW_TOKENS)]
    return _within(examples, positions if signature.decoder else positions * MASK_EVERY // 2)


def _within(examples: Iterable[Example], tokens: int) -> list[Example]:
    chosen = []
    for example in examples:
        if (tokens := tokens - len(example.ids)) < 0:
            break
        chosen.append(example)
    return chosen
