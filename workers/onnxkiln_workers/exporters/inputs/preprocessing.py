"""Keep a tokenizer and a processor as they were loaded, which their files alone do not tell."""

import json
from contextlib import suppress
from typing import Any

import tokenizers

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.preprocessing import PREPROCESSING, Preprocessing, Tokenizer
from onnxkiln_workers.exporters.inputs.source_model import SourceModel

_TEXT, _QUESTION = "The potter's KILN was lit at 6, behind the café.", "When was it lit?"
_CHAT = [{"role": "user", "content": _QUESTION}]
_NEVER = -1000.0  # the score of a piece that only the target language has
_SETTINGS = ("padding_side", "model_max_length", "clean_up_tokenization_spaces", "chat_template")


def keep_preprocessing(request: OptimizeRequest, source: SourceModel, bundle: Bundle) -> None:
    if request.target == "transformers.js":
        tokenizer = None if source.tokenizer is None else _tokenizer(source.tokenizer)
        kept = Preprocessing(tokenizer, _processor(source.processor))
        bundle.write(PREPROCESSING, kept, Preprocessing)


def _processor(processor: Any) -> dict[str, Any] | None:
    parts = (getattr(processor, name, None) for name in ("image_processor", "feature_extractor"))
    part = next((each for each in parts if each is not None), processor)
    return None if part is None else json.loads(part.to_json_string())


def _tokenizer(tokenizer: Any) -> Tokenizer:
    special = {n: t for n, t in tokenizer.special_tokens_map.items() if isinstance(t, str)}
    settings = {name: getattr(tokenizer, name, None) for name in _SETTINGS}
    settings["tokenizer_class"] = type(tokenizer).__name__
    if hasattr(tokenizer, "word_delimiter_token"):
        return _ctc_tokenizer(tokenizer, special, settings)
    definition = None
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # These two hold whatever its last call asked for.
        definition = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    elif hasattr(tokenizer, "spm_source") and not tokenizer.separate_vocabs:
        definition = _marian_definition(tokenizer)
    encoded, chats, decoded = [], [], []
    with suppress(Exception):  # It takes no plain text, or no pair.
        ids = tokenizer(_TEXT)["input_ids"]
        decoded.append((ids, tokenizer.decode(ids, skip_special_tokens=True)))
        for texts in ([_TEXT], [_QUESTION, _TEXT]):
            encoded.append((texts, dict(tokenizer(*texts))))
    with suppress(Exception):  # It has no template, or one that wants other messages.
        prompt = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False)
        chats.append((_CHAT, tokenizer(prompt, add_special_tokens=False)["input_ids"]))
    has_types = "token_type_ids" in tokenizer.model_input_names
    return Tokenizer(definition, special, settings, has_types, encoded, chats, decoded)


def _marian_definition(tokenizer: Any) -> dict[str, Any]:
    """transformers has no tokenizer.json for it. The scores are the source language's."""
    pieces, vocabulary, end = tokenizer.spm_source, tokenizer.get_vocab(), tokenizer.eos_token
    scores = {pieces.id_to_piece(n): pieces.get_score(n) for n in range(len(pieces))}
    rows = [(token, scores.get(token, _NEVER)) for token in sorted(vocabulary, key=vocabulary.get)]
    built = tokenizers.Tokenizer(tokenizers.models.Unigram(rows, tokenizer.unk_token_id))
    built.normalizer = tokenizers.normalizers.NFKC()
    split = tokenizers.pre_tokenizers
    built.pre_tokenizer = split.Sequence([split.WhitespaceSplit(), split.Metaspace()])
    built.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {end}", f"$A $B {end}", [(end, tokenizer.eos_token_id)]
    )
    built.decoder = tokenizers.decoders.Metaspace()
    built.add_special_tokens(tokenizer.all_special_tokens)
    return json.loads(built.to_str())


def _ctc_tokenizer(tokenizer: Any, special: dict[str, str], settings: dict[str, Any]) -> Tokenizer:
    """transformers has no tokenizer.json for it. It only decodes."""
    vocabulary, blank = tokenizer.get_vocab(), tokenizer.pad_token
    if tokenizer.do_lower_case:
        vocabulary = {t.lower() if len(t) == 1 else t: number for t, number in vocabulary.items()}
    space = str(tokenizer.word_delimiter_token)
    definition = {
        "version": "1.0",
        # A reader that drops special tokens first would join the double letters that blanks part.
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": token != blank}
            for token in special.values()
            if token != space
        ],
        **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor")),
        "decoder": {
            "type": "CTC",
            "pad_token": blank,
            "word_delimiter_token": space,
            "cleanup": True,
        },
        "model": {"vocab": vocabulary},
    }
    letter = next((token for token in vocabulary if token.isalpha()), None)
    spoken = (letter, letter, blank, letter, space, letter)
    ids = [vocabulary[token] for token in spoken if token in vocabulary]
    return Tokenizer(definition, special, settings, False, [], [], [(ids, tokenizer.decode(ids))])
