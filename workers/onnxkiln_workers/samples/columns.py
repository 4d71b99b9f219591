"""Which columns of a table, or fields of a record, hold the text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxkiln_workers.samples.labels import cell_of, is_label_column
from onnxkiln_workers.samples.refusals import invalid, listed, shown
from onnxkiln_workers.samples.texts import key_of, trimmed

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
    "comment message tweet utterance question query instruction".split()
)
_ENDINGS = ("text", "body", "content", "sentence")  # Such as review_text.
# With one of these alone, the other half is misspelt: judging by half of each pair would mislead.
_HALVES = {name for pair in _PAIRS for name in pair} - _SINGLES - {"text", "answer", "positive"}

ADVICE = "Name it text, or name a pair text and text_pair."
# A model reads an instruction and what it applies to as one prompt.
_AFTER_INSTRUCTION = ("input", "context")
# "review text" is a name, and "great content" a sample.
_STEMS = _SINGLES | set("full raw clean cleaned original source main post email mail news".split())
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
# A guessed column that is empty in more of the rows that hold prose is the wrong one.
_MAX_EMPTY_SHARE = 0.25


@dataclass(frozen=True)
class Record:
    place: str
    texts: Sequence[str]
    # The column, if its name only suggests that it is the text.
    guessed: str | None = None
    has_prose: bool = False
    # The cells that may be its label, by `key_of` their column.
    labels: Mapping[str, str] = field(default_factory=dict)


def record(
    place: str, names: Sequence[str], columns: Sequence[int], values: Sequence[Any]
) -> Record:
    cells = [value if isinstance(value, str) else "" for value in values]
    keyed = zip(map(key_of, names), values, strict=False)
    labels = {key: cell_of(value) for key, value in keyed if is_label_column(key)}
    texts, first = [cells[column] for column in columns], names[columns[0]]
    if key_of(first) == "instruction":
        texts = ["\n\n".join(filter(None, map(trimmed, texts)))]
    if len(texts) > 1 or key_of(first) == "text":
        return Record(place, texts, labels=labels)
    has_prose = any(" " in cell and any(map(str.isalpha, cell)) for cell in cells)
    return Record(place, texts, first, has_prose, labels)


def with_text(records: Iterable[Record], source: str) -> Iterator[Record]:
    filled, empty, example = 0, 0, None
    for one in records:
        if any(map(trimmed, one.texts)):
            filled += 1
            yield one
        elif one.guessed and one.has_prose:
            empty, example = empty + 1, example or one
    if example and empty > _MAX_EMPTY_SHARE * (filled + empty):
        raise invalid(
            f"In {source}, {shown(example.guessed or '')} is empty in {empty:,} of "
            f"{filled + empty:,} rows that hold other text, so it may not be the text. {ADVICE}"
        )


def text_columns(names: Sequence[str], place: str) -> tuple[int, ...]:
    """The position of the text, or those of a pair, or of an instruction and its input."""
    keys = [key_of(name) for name in names]
    prompts = () if "text" in keys else (("instruction", then) for then in _AFTER_INSTRUCTION)
    pair = next((pair for pair in (*_PAIRS, *prompts) if set(pair) <= set(keys)), None)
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


def names_text(cells: Sequence[str]) -> bool:
    """Whether a row may be a header: `text_columns` finds a column, or says what is unclear."""
    keys = [key_of(cell) for cell in cells if _is_spelt_as_a_name(cell)]
    if "text" not in keys and any(map(is_number, cells)):
        return False
    return bool(_singles(keys) or _HALVES.intersection(keys))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _is_spelt_as_a_name(cell: str) -> bool:
    words = cell.split()
    if len(words) < 2 or key_of(cell) in _HALVES | _SINGLES | {"text"}:
        return True
    return key_of(words[-2]) in _STEMS or not any(word[0].islower() for word in words)


def _singles(keys: Sequence[str]) -> list[str]:
    if "text" in keys:
        return ["text"]
    return [
        key
        for key in keys
        if key in _SINGLES or (key.endswith(_ENDINGS) and not key.startswith(("label", "context")))
    ]
