"""A source's tokenizer and processor, for a consumer that has none of transformers' defaults."""

from dataclasses import dataclass
from typing import Any

PREPROCESSING = "preprocessing"


@dataclass(frozen=True)
class Tokenizer:
    definition: dict[str, Any] | None  # tokenizer.json, if it can be written as one
    special_tokens: dict[str, str]
    settings: dict[str, Any]  # for tokenizer_config.json
    gives_token_types: bool
    # What it gave: for a text or a pair, for a chat's messages, and for ids.
    encoded: list[tuple[list[str], dict[str, list[int]]]]
    chats: list[tuple[list[dict[str, str]], list[int]]]
    decoded: list[tuple[list[int], str]]


@dataclass(frozen=True)
class Preprocessing:
    tokenizer: Tokenizer | None
    processor: dict[str, Any] | None  # every setting of its image processor or feature extractor
