"""The layout of a CSV or TSV file: its separator, its header, and the cells below."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import fmean, mode

from onnxkiln_workers.samples.columns import is_known_name, names_text
from onnxkiln_workers.samples.refusals import invalid, listed
from onnxkiln_workers.samples.texts import lines_of, trimmed

csv.field_size_limit(2**31 - 1)  # Ours is the limit that a refusal should name.

# In a table of one column no separator has a meaning, so it gets one that no text holds.
ONE_COLUMN = "\x1f"
SEPARATORS = ("\t", ";", ",", "|")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line.
_MAX_TITLE_ROWS, ROWS_TO_JUDGE = 10, 100
# In one column, nothing else tells a title from a sample.
_MAX_TITLE_ROWS_OF_ONE_COLUMN = 2
RULE = re.compile(r"(:?-{3,}:?)?")  # The cells below the header of a Markdown table.
# A column's name is a few words and no sentence.
_NAME = re.compile(r"(\S+(\s+\S+){0,3}(?<![.!?]))?")

_IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Header:
    separator: str
    line: int
    names: list[str]


def find_header(text: str, is_header: _IsHeader) -> Header | None:
    declared = declared_separator(text)
    separators = [declared] if declared else SEPARATORS
    found = [
        header
        for separator in (*separators, ONE_COLUMN)
        if (header := _header(text, separator, is_header, skip=bool(declared)))
    ]
    return max(found, key=lambda header: len(header.names), default=None)


def _header(text: str, separator: str, is_header: _IsHeader, skip: bool) -> Header | None:
    """The first row of names, below rows that are narrower: a title, a date, a note."""
    rows = list(islice(rows_of(text, separator, strict=False), skip, _MAX_TITLE_ROWS))
    found, widest = None, 0
    if separator == ONE_COLUMN:
        rows = rows[: _MAX_TITLE_ROWS_OF_ONE_COLUMN + 1]
    for (line, cells), (_, below) in zip_longest(rows, rows[1:], fillvalue=(0, [])):
        width = sum(map(bool, cells))
        if separator == ONE_COLUMN and re.search("[,;\t|]", cells[0]):
            continue
        if (width > widest or widest == 1) and is_header(cells):
            # A lone "Text" was the title if a wider header follows, with rows that fit it.
            if found is None or (width > 1 and len(below) == len(cells)):
                found = Header(separator, line, cells)
            if width > 1:
                break
        widest = max(widest, width)
    return found if found and (len(found.names) > 1 or separator == ONE_COLUMN) else None


def numbered_header(text: str, source: str, is_tsv: bool, columns: Sequence[int]) -> Header:
    """For a table that has no header: one on line 0, with numbers for names."""
    declared = declared_separator(text)

    def first_rows(separator: str) -> list[list[str]]:
        rows = rows_of(text, separator, strict=False, quoted=separator != "\t")
        return [cells for _, cells in islice(rows, bool(declared), ROWS_TO_JUDGE)] or [[]]

    def share_parted(separator: str) -> float:
        return fmean(len(cells) > 1 for cells in first_rows(separator))

    separator = declared or ("\t" if is_tsv else max(SEPARATORS, key=share_parted))
    # Sentences of which only some hold a separator are one column.
    if not declared and share_parted(separator) <= 0.5 and max(columns) == 0:
        separator = ONE_COLUMN
    rows = first_rows(separator)
    if all(map(is_known_name, rows[0])) and names_text(rows[0]):
        raise invalid(
            f"{source} has a header, with {listed(rows[0])}. Give the column's name: a number is "
            "for a table without a header."
        )
    return Header(separator, 0, [str(number + 1) for number in range(mode(map(len, rows)))])


def are_names(cells: Sequence[str]) -> bool:
    return all(map(_NAME.fullmatch, cells))


def may_name_text(cells: Sequence[str]) -> bool:
    return are_names(cells) and names_text(cells)


def declared_separator(text: str) -> str | None:
    declared = _DECLARED.match(text)
    return declared[1] if declared and declared[1] != '"' else None


def body_of(text: str, header: Header, source: str) -> Iterator[tuple[int, list[str]]]:
    quoted = header.separator != "\t" or _quotes_its_cells(text, header)
    try:
        rows = islice(
            rows_of(text, header.separator, quoted=quoted), bool(declared_separator(text)), None
        )
        yield from ((line, cells) for line, cells in rows if line > header.line)
    except csv.Error as error:
        raise invalid(
            f"Line {error.args[0]} of {source} has a quote that is not closed at the end of its "
            'cell. Put the whole text in quotes, and write a quote inside it as "".'
        ) from None


def _quotes_its_cells(text: str, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells; most data sets do not, and a quote is a character there."""
    try:
        spanning = sum("\t" in cell for _, cells in rows_of(text, "\t") for cell in cells)
    except csv.Error:
        return False
    if not spanning:
        return True
    # Two stray quotes enclose the cells between them, although every line is a whole row.
    lines = (cells for line, cells in rows_of(text, "\t", quoted=False) if line > header.line)
    return any(len(cells) != len(header.names) for cells in lines)


def rows_of(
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
