"""The kinds of samples, and how many and how large they may be."""

from dataclasses import dataclass
from typing import Literal

SampleKind = Literal["text", "pairs", "images", "audio", "tensors"]


@dataclass(frozen=True)
class SampleLimits:
    """The defaults are above real use: a check gains nothing from more than a few thousand."""

    count: int = 10_000
    # Of one text: some 25,000 tokens.
    characters: int = 100_000
    # Of all files together, as sent and also unpacked.
    bytes: int = 256 << 20
    # Of one image, which takes three bytes a pixel once it is decoded.
    pixels: int = 64_000_000
    # Of one clip.
    seconds: float = 600
