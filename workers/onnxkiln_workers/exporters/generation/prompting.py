"""Keep a model's prompts: one to time, and its tokenizer's ids for a consumer that has its own."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.generation import (
    PROMPTING,
    QUESTION,
    SENTENCE,
    TIMED,
    Prompt,
    Prompting,
    Tokenized,
)
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.text import PROSE, token_ids
from onnxkiln_workers.exporters.inputs.workloads import CLIP_SECONDS, LENGTH

_TEXTS = {
    "a sentence": SENTENCE,
    "prose": PROSE,
    "code": "def fire(kiln):\n    if kiln.heat >= 1280:  # cone 9\n\n\t\treturn 'done'\n",
    "other scripts": "Größe: 12 m². Печь горит. 窯に火を入れた。 🔥",
}
_ASKED = [{"role": "user", "content": QUESTION}]
_CHATS = {
    "a chat": _ASKED,
    "a chat's second turn": [
        *_ASKED,
        {"role": "assistant", "content": "To make it hard."},
        {"role": "user", "content": "How hot?"},
    ],
    "a chat with a system message": [{"role": "system", "content": "Be brief."}, *_ASKED],
}
_PROMPT_IDS = 5
_TIMED_TOKENS = 32


def record_prompting(sampler: Sampler, bundle: Bundle) -> None:
    if sampler.signature.decoder != "causal":
        return
    ids = sampler.decoder_vocabulary.fill(np.ones((1, _PROMPT_IDS)))[0].tolist()
    found = Prompting(sampler.signature.max_length, ids)
    if plain := token_ids(sampler.source, "decoder", SENTENCE):
        tokenizer = deepcopy(sampler.source.tokenizer)
        found = replace(
            found,
            texts=_tokenized(tokenizer, _TEXTS),
            chats=_tokenized(tokenizer, _CHATS),
            adds_special_tokens=plain != tokenizer.encode(SENTENCE, add_special_tokens=False),
            end_token=tokenizer.eos_token_id,
        )
    bundle.write(PROMPTING, found, Prompting)


def record_timed_prompt(sampler: Sampler, bundle: Bundle) -> None:
    """A model with few positions keeps half of them for the prompt, and gets none if too few."""
    signature, room = sampler.signature, sampler.signature.max_decoder_length
    if (count := min(_TIMED_TOKENS, room // 2) if room else _TIMED_TOKENS) < 2:
        return
    longest = signature.max_length or LENGTH + count
    if signature.decoder == "causal":
        mask = np.ones((1, min(LENGTH, max(1, longest - count))), np.int64)
        inputs = {"input_ids": sampler.decoder_vocabulary.fill(mask), "attention_mask": mask}
    elif signature.reads == "text":
        inputs = sampler.text(np.ones((1, min(LENGTH, longest)), np.int64))
    else:
        inputs = sampler.media(1, CLIP_SECONDS)
    bundle.write(TIMED, Prompt(inputs, count), Prompt)


def _tokenized(tokenizer: Any, sources: dict[str, Any]) -> list[Tokenized]:
    found = []
    for name, source in sources.items():
        with suppress(Exception):  # There may be no template, or it may refuse a role.
            if isinstance(source, str):
                ids = tokenizer(source, verbose=False)["input_ids"]
            else:
                options = {"add_generation_prompt": True, "return_dict": True}
                ids = tokenizer.apply_chat_template(source, **options)["input_ids"]
            text = tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            found.append(Tokenized(name, source, ids, text))
        if not found:
            break
    return found
