"""Which columns of a table, or fields of a record, hold the text.

Unless the user names them, the first of these that is present decides: a pair from `_PAIRS`,
`text`, an instruction with its input, the only likely name.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxkiln_workers.contract.samples import SampleFile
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

OPTION = "--text-column (text_column in an upload, in Python and in the dashboard)"
ADVICE = f"Name the text's column, or a pair's two as A,B, with {OPTION}."
HEADERLESS_ADVICE = (
    f"Name the text's column with {OPTION}, or give its number, from 1, if there is no header."
)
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
    texts: Sequence[str] = ()
    columns: Sequence[str] = ()
    # Why it is no sample if it has no text: a field of `LeftOut`.
    reason: str = "no_text"
    # The column, if its name only suggests that it is the text.
    guessed: str | None = None
    has_prose: bool = False
    # The cells that may be its label, by `key_of` their column.
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_text(self) -> bool:
        return any(map(trimmed, self.texts))


def record(
    place: str, names: Sequence[str], columns: Sequence[int], values: Sequence[Any], is_named: bool
) -> Record:
    cells = [value if isinstance(value, str) else "" for value in values]
    others = (cell for n, cell in enumerate(zip(names, values, strict=False)) if n not in columns)
    labels = {key_of(name): cell_of(v) for name, v in others if is_label_column(key_of(name))}
    texts, read = [cells[column] for column in columns], [names[column] for column in columns]
    first, last = key_of(read[0]), key_of(read[-1])
    if first == "instruction" and last in _AFTER_INSTRUCTION:
        texts = ["\n\n".join(filter(None, map(trimmed, texts)))]
    guessed = None if is_named or len(texts) > 1 or first == "text" else read[0]
    has_prose = any(" " in cell and any(map(str.isalpha, cell)) for cell in cells)
    return Record(place, texts, read, guessed=guessed, has_prose=has_prose, labels=labels)


def doubting_guesses(records: Iterable[Record], source: str) -> Iterator[Record]:
    """The same records, and at their end a refusal if a guessed column was often empty."""
    filled, empty, example = 0, 0, None
    for one in records:
        if one.has_text:
            filled += 1
        elif one.guessed and one.has_prose:
            empty, example = empty + 1, example or one
        yield one
    if example and empty > _MAX_EMPTY_SHARE * (filled + empty):
        raise invalid(
            f"In {source}, {shown(example.guessed or '')} is empty in {empty:,} of "
            f"{filled + empty:,} rows that hold other text, so it may not be the text. {ADVICE}"
        )


def text_columns(names: Sequence[str], place: str, wanted: str | None) -> tuple[int, ...]:
    """The position of the text, or those of a pair, or of an instruction and its input."""
    if wanted:
        return _named_columns(names, place, wanted)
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
            f"{listed([names[index] for index in found])}. {ADVICE}"
        )
    return tuple(found)


def names_text(cells: Sequence[str]) -> bool:
    """Whether a row may be a header: `text_columns` finds a column, or says what is unclear."""
    keys = [key_of(cell) for cell in cells if _is_spelt_as_a_name(cell)]
    if "text" not in keys and any(map(is_number, cells)):
        return False
    return bool(_singles(keys) or _HALVES.intersection(keys))


def is_known_name(cell: str) -> bool:
    key = key_of(cell)
    return key in {"", "id", "idx", "index", "text", *_SINGLES, *_HALVES} or is_label_column(key)


def numbers_in(wanted: str) -> tuple[int, ...]:
    """The positions, from 0, if the user gave the columns by their numbers."""
    if not re.fullmatch(r"[1-9][0-9]{0,3}( *, *[1-9][0-9]{0,3})?", wanted):
        return ()
    return tuple(int(number) - 1 for number in wanted.split(","))


def matches(names: Sequence[str], wanted: str) -> list[list[int]]:
    """For each column that the user named, the positions that have its name."""

    def positions(name: str) -> list[int]:
        exact = [n for n, other in enumerate(names) if name and other == name]
        key = key_of(name)
        return exact or [n for n, other in enumerate(names) if key and key_of(other) == key]

    # A name may itself hold a comma.
    whole = [n for n in positions(wanted) if names[n].count(",") == wanted.count(",")]
    return [whole] if whole else [positions(name.strip()) for name in wanted.split(",")]


def require_column(wanted: str, file: SampleFile | None) -> None:
    """An upload keeps only the texts, so a request cannot choose another of its file's columns."""
    read = file.columns if file else []
    if matches(read, wanted) != [[position] for position in range(len(read))]:
        raise invalid(
            f"text_column is {shown(wanted)}, and the upload was read from "
            f"{listed(read) or 'no column'}. Upload the file again with that text_column, or "
            "leave it out."
        )


def _named_columns(names: Sequence[str], place: str, wanted: str) -> tuple[int, ...]:
    found = matches(names, wanted)
    if len(found) > 2:
        raise invalid(f"{shown(wanted)} names {len(found)} columns. Name one, or a pair's two.")
    for name, positions in zip(wanted.split(","), found, strict=False):
        if not positions:
            raise invalid(
                f"{place} has no column {shown(name.strip())}: it has {listed(names)}. {ADVICE}"
            )
        if len(positions) > 1:
            raise invalid(f"{place} has several columns named {shown(name.strip())}. Rename one.")
    return tuple(position for (position,) in found)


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
