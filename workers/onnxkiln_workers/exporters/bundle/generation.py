"""What a bundle keeps of how its source generates: a search, and what its tokenizer gives."""

from dataclasses import dataclass, field
from typing import Any

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.stored import Array

LOADER = "onnx_generation.py"
# Keys in the bundle: a `Search` on a padded batch, a `Prompting`, and a `Prompt`.
GREEDY, PROMPTING, TIMED = "loader-search", "prompting", "timed-prompt"
SENTENCE, QUESTION = "The kiln was lit at dawn, and", "Why is clay fired?"


@dataclass(frozen=True)
class Search:
    """One run of `generate`: the scores that it chose from at each step, and what it chose."""

    inputs: Tensors
    settings: dict[str, Any]
    scores: list[Array]
    tokens: Array


@dataclass(frozen=True)
class Prompt:
    """The one row whose generation is timed."""

    inputs: Tensors
    new_tokens: int


@dataclass(frozen=True)
class Tokenized:
    name: str  # in a message
    source: str | list[dict[str, str]]  # a text, or the messages of a chat
    ids: list[int]
    decoded: str  # from those ids, without special tokens


@dataclass(frozen=True)
class Prompting:
    """Of a decoder-only model."""

    max_length: int | None
    ids: list[int]  # a prompt that needs no tokenizer
    # The first of each is the snippet's. Empty where there is no tokenizer, or no chat template.
    texts: list[Tokenized] = field(default_factory=list)
    chats: list[Tokenized] = field(default_factory=list)
    adds_special_tokens: bool = False  # to a text
    end_token: int | None = None  # the tokenizer's
