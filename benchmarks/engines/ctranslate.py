"""A converted model in CTranslate2."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks import cases
from benchmarks.engines import WHISPER_PROMPT, Calls, Engine, Feed, generating
from benchmarks.table import Row
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit


class Stack:
    """What all four kinds of model share. Most of their calls take tokens, and not ids."""

    kind: type

    def __init__(self, folder: Path) -> None:
        self.model = self.kind(str(folder), intra_threads=cpu_limit())
        self.tokenizer = cases.tokenizer_of(folder)

    def tokens(self, ids: np.ndarray) -> list[str]:
        return [self.tokenizer.id_to_token(number) for number in ids[0]]


class Encoder(Stack):
    kind = ctranslate2.Encoder

    def read(self, case: Feed) -> np.ndarray:
        rows = zip(case["input_ids"], case["attention_mask"].sum(1), strict=True)
        states = self.model.forward_batch([ids[:length].tolist() for ids, length in rows])
        return np.array(states.last_hidden_state)


class Decoder(Stack):
    kind = ctranslate2.Generator

    def generate(self, inputs: Feed, count: int) -> list[int]:
        # Only when it is left out of the result is the prompt read in one call.
        (result,) = self.model.generate_batch(
            [self.tokens(inputs["input_ids"])],
            min_length=count,
            max_length=count,
            include_prompt_in_result=False,
        )
        return result.sequences_ids[0]

    def read(self, case: Feed) -> np.ndarray:
        return np.array(self.model.forward_batch(case["input_ids"].tolist()))


class Translator(Stack):
    kind = ctranslate2.Translator

    def generate(self, inputs: Feed, count: int) -> list[int]:
        result = self._translate(inputs, min_decoding_length=count, max_decoding_length=count)
        return [self.tokenizer.token_to_id(token) for token in result.hypotheses[0]]

    def read(self, case: Feed) -> np.ndarray:
        ids = case["decoder_input_ids"]
        result = self._translate(
            case,
            target_prefix=[self.tokens(ids)[1:]],
            min_decoding_length=0,
            max_decoding_length=ids.size,
            return_logits_vocab=True,
        )
        return _stacked(result.logits[0])

    def _translate(self, inputs: Feed, **options: object) -> ctranslate2.TranslationResult:
        source = self.tokens(inputs["input_ids"])
        return self.model.translate_batch([source], beam_size=1, **options)[0]


class Whisper(Stack):
    kind = ctranslate2.models.Whisper

    def generate(self, inputs: Feed, count: int) -> list[int]:
        # It has no least length, and makes half of `max_length`. -1 is the model's own list.
        never = [-1, self.tokenizer.token_to_id("<|endoftext|>")]
        result = self._hear(inputs, WHISPER_PROMPT, max_length=2 * count, suppress_tokens=never)
        return result.sequences_ids[0]

    def read(self, case: Feed) -> np.ndarray:
        tokens = self.tokens(case["decoder_input_ids"])
        steps = len(tokens) - len(WHISPER_PROMPT) + 1
        options = {"suppress_tokens": [], "suppress_blank": False, "return_logits_vocab": True}
        return _stacked(self._hear(case, tokens, max_length=2 * steps, **options).logits[0])

    def _hear(self, inputs: Feed, prompt: object, **options: object) -> object:
        features = ctranslate2.StorageView.from_array(inputs["input_features"])
        return self.model.generate(features, [list(prompt)], beam_size=1, **options)[0]


STACKS = {
    "feature-extraction": Encoder,
    "text-generation": Decoder,
    "text2text-generation": Translator,
    "automatic-speech-recognition": Whisper,
}


def load(row: Row, provider: str, path: Path) -> Engine:
    if row.new_tokens:
        return generating(STACKS[row.model.task](path).generate)
    encoder = Encoder(path.parent)

    def bind(feed: Feed) -> Calls:
        return (partial(encoder.read, feed),) * 2

    return bind


def outputs(row: Row, provider: str, plain: Path, folder: Path) -> Iterator[np.ndarray]:
    return map(STACKS[row.model.task](folder).read, cases.read(plain))


def _stacked(steps: list) -> np.ndarray:
    return np.stack([np.array(step).ravel() for step in steps])[None]
