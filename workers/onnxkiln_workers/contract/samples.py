"""The kinds of samples, how many and how large they may be, and how their file was read."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

SampleKind = Literal["text", "pairs", "images", "audio", "tensors"]

MAX_COLUMN = 200  # characters
TEXT_COLUMN = (
    "The column or JSON field that holds the texts, or two with a comma between them for a pair. "
    "For a table without a header, the column's number, from 1. Default: found by its name."
)


class LeftOut(BaseModel):
    """The rows that gave no sample, by the reason. Blank lines are no rows."""

    no_text: int = Field(0, description="Their text was empty or null.")
    above_header: int = Field(0, description="Titles and notes above a table's header.")
    repeated_header: int = Field(0, description="The header again, as in files that were joined.")
    markdown: int = Field(0, description="Code fences, and the rule below a table's header.")


class SampleFile(BaseModel):
    """How a file of texts was read. It is no part of the samples' id."""

    columns: list[str] = Field(
        [],
        description="The columns or JSON fields of the texts; their numbers if there is no header. "
        "Empty where each line or item is a sample.",
    )
    left_out: LeftOut = LeftOut()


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
