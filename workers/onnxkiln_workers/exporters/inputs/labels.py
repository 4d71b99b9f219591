"""What the samples' labels mean for this model, or why they give no score."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers import Tokenizer, decoders, models

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.accuracy import Head, Scoring, Truth
from onnxkiln_workers.exporters.bundle.words import words_of
from onnxkiln_workers.exporters.inputs.bounds import reading_of
from onnxkiln_workers.exporters.inputs.classes import Truths, read_classes, unknown_first
from onnxkiln_workers.exporters.inputs.media import heard_seconds
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.pipeline.runtime.progress import warn
from onnxkiln_workers.samples import Labels, Samples
from onnxkiln_workers.samples.media import is_longer
from onnxkiln_workers.samples.refusals import listed, shown

_LISTED_CLASSES = 20
_MAX_TRANSCRIPT_TOKENS = 448  # Whisper's, for 30 seconds
_SPELT_TOKENS = 64


@dataclass(frozen=True)
class Labelled:
    scoring: Scoring | None = None
    truths: Truths = field(default_factory=list)  # for each sample
    notes: Sequence[str] = ()
    # Why there is no score, although there are labels.
    fault: KilnError | None = None


def read_labels(source: SourceModel, samples: Samples | None) -> Labelled:
    if samples is None or not samples.labels:
        return Labelled(notes=samples.unread if samples else ())
    try:
        if source.task == "automatic-speech-recognition":
            found = _transcribed(source, samples)
        elif reading_of(source).layout == "pooled":
            found = _classified(source, samples)
        else:
            raise KilnError(
                ErrorCode.INVALID_VALUE,
                f"A {source.task} model has no score against {samples.labels[0].origin}: only "
                "classifiers of texts, images or clips and speech recognition have one.",
            )
    except KilnError as fault:
        found = Labelled(fault=fault)
    return replace(found, notes=(*samples.unread, *found.notes))


def concluded(
    labelled: Labelled, judged: Sequence[Truth | None], max_drop: float | None
) -> tuple[Scoring | None, list[str]]:
    """With notes. Labels that give no score fail only a request that bounds the score."""
    scoring, fault, notes = labelled.scoring, labelled.fault, list(labelled.notes)
    given = [truth for truth in judged if truth is not None]
    if scoring and not given:
        fault = _unfit(f"No judged sample has a label in {scoring.origin}.")
    elif scoring and scoring.head == "number" and len(set(given)) < 2:
        fault = _unfit(f"A correlation needs different numbers in {scoring.origin}.")
    if fault and max_drop is not None:
        message = f"max_score_drop cannot be judged. {' '.join([fault.message, *notes])}"
        raise KilnError(fault.code, message)
    if fault:
        scoring, notes = None, [f"The labels were not used. {fault.message}", *notes]
    elif scoring and (missing := len(judged) - len(given)):
        notes.append(f"The scores leave out {missing} of the judged samples, for want of a label.")
    for note in notes:
        warn(note)
    return scoring and replace(scoring, max_drop=max_drop), notes


def _classified(source: SourceModel, samples: Samples) -> Labelled:
    names = [str(name) for _, name in sorted(source.config.id2label.items())]
    heads = _heads(reading_of(source).labels, len(names))
    for labels in samples.labels:
        for head in heads:
            if truths := read_classes(labels.values, names, head):
                return Labelled(Scoring(head, labels.origin + _numbering(labels, names)), truths)
    labels = next((each for each in samples.labels if each.kind == "labels"), samples.labels[0])
    theirs = listed(unknown_first(labels.values, names, heads[-1]), _LISTED_CLASSES)
    if "number" in heads:
        ours = "gives one number. Give a number for each sample."
    else:
        ours = (
            f"has {listed(names, _LISTED_CLASSES)}. Give these names, or their numbers from 0 to "
            f"{len(names) - 1}."
        )
    raise _unfit(f"The samples have {theirs} in {labels.origin}, and the model {ours}")


def _numbering(labels: Labels, names: Sequence[str]) -> str:
    """A data set may count its classes in another order than the model, which nothing shows."""
    if len(names) < 2 or names[0] == "LABEL_0" or names[0].isdigit():
        return ""
    if not any(value[:1].isdigit() and value not in names for value in labels.values):
        return ""
    first = ", ".join(f"{number} is {shown(name)}" for number, name in enumerate(names[:3]))
    return f" ({first}{', ...' if names[3:] else ''})"


def _heads(labels: str, count: int) -> list[Head]:
    """The first that the labels fit is taken."""
    if count == 1:
        return ["number"] if labels == "scores" else ["yes or no", "number"]
    if labels == "scores":
        message = f"A regression on {count} numbers at once has no score."
        raise KilnError(ErrorCode.INVALID_VALUE, message)
    return ["any classes" if labels == "any" else "one class"]


def _transcribed(source: SourceModel, samples: Samples) -> Labelled:
    labels = next((each for each in samples.labels if each.kind == "transcripts"), None)
    if labels is None or samples.kind != "audio":
        raise _unfit(
            f"A word error rate needs transcripts, and the samples have only "
            f"{samples.labels[0].origin}. Put a .txt beside each clip, or a metadata.csv with the "
            "columns file_name and transcription among them."
        )
    signature, seconds = signature_of(source), heard_seconds(source)
    is_cut = [is_longer(file, seconds) for file in samples.files]
    pairs = list(zip((" ".join(words_of(text)) for text in labels.values), is_cut, strict=True))
    truths: Truths = [words if words and not cut else None for words, cut in pairs]
    notes = []
    if cut := sum(bool(words and cut) for words, cut in pairs):
        notes.append(
            f"The check hears {seconds:g} seconds of a clip, so {cut} of the transcripts count as "
            "missing. Cut those clips shorter."
        )
    scoring = Scoring(
        "generated" if signature.decoder else "frames",
        labels.origin,
        tokenizer=_speller(source.tokenizer or getattr(source.processor, "tokenizer", None)),
        max_tokens=min(_MAX_TRANSCRIPT_TOKENS, signature.max_decoder_length or 1 << 30),
    )
    return Labelled(scoring, truths, notes)


def _speller(tokenizer: Any) -> str:
    """The tokenizer's decoding in a form that needs no transformers, held to the original."""
    if tokenizer is None:
        raise _unfit("A word error rate needs the model's tokenizer. Save it with the model.")
    with suppress(Exception):  # A tokenizer of the model's own may lack any of this.
        speller, plain = _copied(tokenizer)
        ids = random.Random(0).sample(plain, min(_SPELT_TOKENS, len(plain)))
        if words_of(speller.decode(ids)) == words_of(tokenizer.decode(ids)):
            return speller.to_str()
    raise KilnError(
        ErrorCode.INVALID_VALUE,
        f"The check cannot spell words as {type(tokenizer).__name__} does, so it has no word "
        "error rate for this model.",
    )


def _copied(tokenizer: Any) -> tuple[Tokenizer, list[int]]:
    """And the ids of its tokens that are part of a text."""
    vocabulary = tokenizer.get_vocab()
    space = str(getattr(tokenizer, "word_delimiter_token", None) or "\N{LOWER ONE EIGHTH BLOCK}")
    special = set(map(str, tokenizer.all_special_tokens)) - {space}
    if hasattr(tokenizer, "backend_tokenizer"):
        speller = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    else:
        speller = Tokenizer(models.WordLevel(vocabulary))
        by_pieces = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
        steps = [decoders.ByteLevel()] if hasattr(tokenizer, "byte_decoder") else by_pieces
        speller.decoder = decoders.Sequence(steps)
    speller.add_special_tokens(sorted(special))
    plain = (token for token in vocabulary.keys() - special if token == space or words_of(token))
    return speller, sorted(vocabulary[token] for token in plain)


def _unfit(message: str) -> KilnError:
    return KilnError(ErrorCode.INVALID_SAMPLES, message)
