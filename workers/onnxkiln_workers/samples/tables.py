"""CSV and TSV: the separator, the header, and the columns (or a record's fields) of the text."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.samples.refusals import invalid, listed, shown
from onnxkiln_workers.samples.texts import Row, lines_of, trimmed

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

_ADVICE = "Name it text, or name a pair text and text_pair."
csv.field_size_limit(2**31 - 1)  # Ours is the limit that a refusal should name.

# In a table of one column no separator has a meaning, so it gets one that no text holds.
_ONE_COLUMN = "\x1f"
_SEPARATORS = ("\t", ";", ",", "|")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line.
_MAX_TITLE_ROWS = 10
# A column's name is a few words and no sentence.
_NAME = re.compile(r"(\S+(\s+\S+){0,3}(?<![.!?]))?")


@dataclass(frozen=True)
class Header:
    separator: str
    line: int
    names: list[str]


def read_table(text: str, source: str) -> Iterator[Row]:
    header = find_header(text)
    if header is None:
        first = next(filter(None, (trimmed(line).strip(",;") for line in lines_of(text))), None)
        if first is None:
            return
        raise invalid(
            f"{source} has no header that names its text column; it begins with "
            f"{shown(first[:60])}. {_ADVICE} A .txt file needs no header."
        )
    columns = text_columns(header.names, source)
    for line, cells in _body(text, header, source):
        place = f"Line {line} of {source}"
        if any(cells[len(header.names) :]):
            raise invalid(
                f"{place} has more cells than the header's {len(header.names)}. "
                f"Put quotes around a text that holds {header.separator!r}."
            )
        if cells == header.names:  # Joined files repeat it.
            continue
        texts = [cells[column] if column < len(cells) else "" for column in columns]
        name = header.names[columns[0]]
        if texts == [name] and name.lower() != "text":
            raise invalid(
                f"{place} repeats {shown(name)}, so that seems to be a label and no header. "
                f"Add a header that has the text column. {_ADVICE}"
            )
        yield place, texts


def is_table(text: str, may_be_one_column: bool) -> bool:
    """For a file whose name does not say: a header, and as many cells in the rows below."""
    header = find_header(text)
    if header is None:
        return False
    if header.separator == _ONE_COLUMN:
        return may_be_one_column and header.line == 1 and header.names[0].lower() == "text"
    with suppress(KilnError):
        rows = islice(_body(text, header, ""), 100)
        return {len(cells) for _, cells in rows} == {len(header.names)}
    return False


def find_header(text: str) -> Header | None:
    declared = _DECLARED.match(text)
    separators = [declared[1]] if declared and declared[1] not in '"\n' else _SEPARATORS
    found = [
        header
        for separator in (*separators, _ONE_COLUMN)
        if (header := _header(text, separator, skip=bool(declared)))
    ]
    return max(found, key=lambda header: len(header.names), default=None)


def _header(text: str, separator: str, skip: bool) -> Header | None:
    """The first row of names, below rows that are narrower: a title, a date, a note."""
    rows = list(islice(_rows(text, separator, strict=False), skip, _MAX_TITLE_ROWS))
    found, widest = None, 0
    for (line, cells), (_, below) in zip_longest(rows, rows[1:], fillvalue=(0, [])):
        width = sum(map(bool, cells))
        if separator == _ONE_COLUMN and re.search("[,;\t|]", cells[0]):
            continue
        if (width > widest or widest == 1) and _are_names(cells):
            # A lone "Text" was the title if a wider header follows, with rows that fit it.
            if found is None or (width > 1 and len(below) == len(cells)):
                found = Header(separator, line, cells)
            if width > 1:
                break
        widest = max(widest, width)
    return found if found and (len(found.names) > 1 or separator == _ONE_COLUMN) else None


def _are_names(cells: list[str]) -> bool:
    return all(map(_NAME.fullmatch, cells)) and _names_text(cells)


def _body(text: str, header: Header, source: str) -> Iterator[tuple[int, list[str]]]:
    quoted = True
    if header.separator == "\t":
        # Spreadsheets quote a TSV's cells; most data sets do not, and a quote is a character there.
        try:
            for _ in _rows(text, "\t"):
                pass
        except csv.Error:
            quoted = False
    try:
        rows = _rows(text, header.separator, quoted=quoted)
        yield from ((line, cells) for line, cells in rows if line > header.line)
    except csv.Error as error:
        raise invalid(
            f"Line {error.args[0]} of {source} has a quote that is not closed at the end of its "
            'cell. Put the whole text in quotes, and write a quote inside it as "".'
        ) from None


def _rows(
    text: str, separator: str, strict: bool = True, quoted: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts. An error holds that line."""
    reader = csv.reader(
        lines_of(text),
        delimiter=separator,
        skipinitialspace=separator != " ",
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [trimmed(cell) for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def text_columns(names: Sequence[str], place: str) -> tuple[int, ...]:
    """The position of the text, or those of a pair."""
    keys = [_key(name) for name in names]
    pair = next((pair for pair in _PAIRS if set(pair) <= set(keys)), None)
    chosen = pair or _singles(keys)
    found = [index for key in dict.fromkeys(chosen) for index, k in enumerate(keys) if k == key]
    if not found:
        raise invalid(f"{place} has no text column: it has {listed(names)}. {_ADVICE}")
    if len(found) > (2 if pair else 1):
        raise invalid(
            f"{place} has several columns that may be the text: "
            f"{listed([names[index] for index in found])}. Keep or name one as text, "
            "or name a pair text and text_pair."
        )
    return tuple(found)


def _names_text(names: Sequence[str]) -> bool:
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
