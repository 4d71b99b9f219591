"""Which columns of a table, or fields of a record, hold the text."""

import re
from collections.abc import Sequence

from onnxkiln_workers.samples.refusals import invalid, listed

# In the order in which a model takes them. The first pair that is present wins.
_PAIRS = (
    ("text", "textpair"),
    *((f"{stem}1", f"{stem}2") for stem in ("text", "sentence", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("text", "sentence")),
    ("premise", "hypothesis"),
    ("anchor", "positive"),
    *(
        (first, second)
        for first in ("question", "query")
        for second in ("context", "passage", "document", "sentence", "text", "answer")
    ),
)
_SINGLES = frozenset(
    "sentence sentences texts prompt input inputs content body document article passage review "
    "comment message tweet utterance question query".split()
)
_ENDINGS = ("text", "body", "content", "sentence")  # Such as review_text.
# With one of these alone, the other half is misspelt: judging by half of each pair would mislead.
_HALVES = {name for pair in _PAIRS for name in pair} - _SINGLES - {"text", "answer", "positive"}

ADVICE = "Name it text, or name a pair text and text_pair."


def text_columns(names: Sequence[str], place: str) -> tuple[int, ...]:
    """The position of the text, or those of a pair."""
    keys = [_key(name) for name in names]
    pair = next((pair for pair in _PAIRS if set(pair) <= set(keys)), None)
    chosen = pair or _singles(keys)
    found = [index for key in dict.fromkeys(chosen) for index, k in enumerate(keys) if k == key]
    if not found:
        raise invalid(f"{place} has no text column: it has {listed(names)}. {ADVICE}")
    if len(found) > (2 if pair else 1):
        raise invalid(
            f"{place} has several columns that may be the text: "
            f"{listed([names[index] for index in found])}. Keep or name one as text, "
            "or name a pair text and text_pair."
        )
    return tuple(found)


def names_text(names: Sequence[str]) -> bool:
    """Whether a row may be a header: `text_columns` finds a column, or says what is unclear."""
    keys = [_key(name) for name in names]
    return bool(_singles(keys) or _HALVES.intersection(keys))


def _singles(keys: Sequence[str]) -> list[str]:
    if "text" in keys:
        return ["text"]
    return [
        key
        for key in keys
        if key in _SINGLES or (key.endswith(_ENDINGS) and not key.startswith(("label", "context")))
    ]


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()
