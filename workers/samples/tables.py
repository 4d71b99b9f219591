"""CSV and TSV: find the separator and the header, then read the text columns."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from workers.contract.errors import KilnError
from workers.samples.columns import ADVICE, names_text, text_columns
from workers.samples.refusals import invalid, shown
from workers.samples.texts import Row, trimmed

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
        first = next(filter(None, (trimmed(line).strip(",;") for line in io.StringIO(text))), None)
        if first is None:
            return
        raise invalid(
            f"{source} has no header that names its text column; it begins with "
            f"{shown(first[:60])}. {ADVICE} A .txt file needs no header."
        )
    columns = text_columns(header.names, source)
    for line, cells in _body(text, header, source):
        place = f"Line {line} of {source}"
        if any(cells[len(header.names) :]):
            raise invalid(
                f"{place} has more cells than the header's {len(header.names)}. "
                f"Put quotes around a text that holds {header.separator!r}."
            )
        if cells != header.names:  # Joined files repeat it.
            yield place, [cells[column] if column < len(cells) else "" for column in columns]


def is_table(text: str) -> bool:
    """For a file whose name does not say: a header, and as many cells in the rows below."""
    header = find_header(text)
    if header is None or header.separator == _ONE_COLUMN:
        return False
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
    widest = 0
    with suppress(csv.Error):
        for line, cells in islice(_rows(text, separator, strict=False), skip, _MAX_TITLE_ROWS):
            width = sum(map(bool, cells))
            alone = separator == _ONE_COLUMN
            if alone and re.search("[,;\t|]", cells[0]):
                continue
            fits = (width > widest or widest == 1) and (alone or len(cells) > 1)
            if fits and all(map(_NAME.fullmatch, cells)) and names_text(cells):
                return Header(separator, line, cells)
            widest = max(widest, width)
    return None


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
        io.StringIO(text),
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
