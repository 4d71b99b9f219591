"""CSV and TSV: the separator, the header, and the rows."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.samples.columns import (
    ADVICE,
    Record,
    is_number,
    names_text,
    record,
    text_columns,
)
from onnxkiln_workers.samples.refusals import invalid, shown
from onnxkiln_workers.samples.texts import key_of, lines_of, trimmed

csv.field_size_limit(2**31 - 1)  # Ours is the limit that a refusal should name.

# In a table of one column no separator has a meaning, so it gets one that no text holds.
_ONE_COLUMN = "\x1f"
_SEPARATORS = ("\t", ";", ",", "|")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line.
_MAX_TITLE_ROWS = 10
# In one column, nothing else tells a title from a sample.
_MAX_TITLE_ROWS_OF_ONE_COLUMN = 2
FENCE = re.compile(r"(`{3,}|~{3,})[\w-]*")  # Markdown's, around what a chat model wrote.
_RULE = re.compile(r"(:?-{3,}:?)?")  # The cells below the header of a Markdown table.
# A column's name is a few words and no sentence.
_NAME = re.compile(r"(\S+(\s+\S+){0,3}(?<![.!?]))?")

_IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Header:
    separator: str
    line: int
    names: list[str]


def read_table(text: str, source: str, is_tsv: bool = False) -> Iterator[Record]:
    header = find_header(text)
    if header is None:
        first = next(filter(None, (trimmed(line).strip(",;") for line in lines_of(text))), None)
        if first is None:
            return
        raise invalid(
            f"{source} has no header that names its text column; it begins with "
            f"{shown(first[:60])}. {ADVICE} A .txt file needs no header."
        )
    names, columns = header.names, text_columns(header.names, source)
    for line, cells in body_of(text, header, source):
        is_rule = header.separator == "|" and all(map(_RULE.fullmatch, cells))
        if cells == names or is_rule:  # Joined files repeat the header.
            continue
        place = f"Line {line} of {source}"
        if fault := _fault(cells, header, columns, is_tsv):
            raise invalid(f"{place} {fault}")
        yield record(place, names, columns, cells + [""] * (len(names) - len(cells)))


def _fault(cells: list[str], header: Header, columns: tuple[int, ...], is_tsv: bool) -> str | None:
    """Why a row cannot be read without a guess."""
    names = header.names
    if any(cells[len(names) :]):
        return (
            f"has more cells than the header's {len(names)}. "
            f"Put quotes around a text that holds {header.separator!r}."
        )
    if len(cells) == 1 and FENCE.fullmatch(cells[0]):
        return "is a Markdown fence with more text below it. Keep only the table."
    if len(cells) <= min(columns) and not all(map(is_number, cells)):
        return "ends before the text column. Put quotes around a text that holds a line break."
    if is_tsv and header.separator == _ONE_COLUMN and "\n" in cells[0]:
        return (
            "opens a quote that a later line closes, which may be one text or several. Name the "
            "file .csv if it is one, or .txt, without its header, if each line is a text."
        )
    repeated = (name for name, cell in zip(names, cells, strict=False) if name and name == cell)
    if len(columns) == 1 and key_of(names[columns[0]]) != "text" and (name := next(repeated, "")):
        return (
            f"repeats {shown(name)}, so that seems to be a label and no header. "
            f"Add a header that has the text column. {ADVICE}"
        )
    return None


def is_table(text: str, may_be_one_column: bool) -> bool:
    """For a file whose name does not say: a header, and as many cells in the rows below."""
    header = find_header(text)
    if header is None:
        return False
    names_the_text = "text" in map(str.lower, header.names)
    if header.separator == _ONE_COLUMN:
        return may_be_one_column and header.line == 1 and names_the_text
    first = next(islice(lines_of(text), header.line - 1, None))
    if names_the_text and header.line == 1 and " " not in first.strip():
        return True  # It is no sentence, and so a row that does not fit is a fault.
    with suppress(KilnError):
        rows = [cells for _, cells in islice(body_of(text, header, ""), 100)]
        if {len(cells) for cells in rows} != {len(header.names)}:
            return False
        # In prose a space follows the comma.
        if header.separator in ",;" and f"{header.separator} " in first and not names_the_text:
            return any(all(map(is_number, column)) for column in zip(*rows, strict=True))
        return True
    return False


def find_header(text: str, is_header: _IsHeader = names_text) -> Header | None:
    declared = _DECLARED.match(text)
    separators = [declared[1]] if declared and declared[1] not in '"\n' else _SEPARATORS
    found = [
        header
        for separator in (*separators, _ONE_COLUMN)
        if (header := _header(text, separator, is_header, skip=bool(declared)))
    ]
    return max(found, key=lambda header: len(header.names), default=None)


def _header(text: str, separator: str, is_header: _IsHeader, skip: bool) -> Header | None:
    """The first row of names, below rows that are narrower: a title, a date, a note."""
    rows = list(islice(_rows(text, separator, strict=False), skip, _MAX_TITLE_ROWS))
    found, widest = None, 0
    if separator == _ONE_COLUMN:
        rows = rows[: _MAX_TITLE_ROWS_OF_ONE_COLUMN + 1]
    for (line, cells), (_, below) in zip_longest(rows, rows[1:], fillvalue=(0, [])):
        width = sum(map(bool, cells))
        if separator == _ONE_COLUMN and re.search("[,;\t|]", cells[0]):
            continue
        if (
            (width > widest or widest == 1)
            and all(map(_NAME.fullmatch, cells))
            and is_header(cells)
        ):
            # A lone "Text" was the title if a wider header follows, with rows that fit it.
            if found is None or (width > 1 and len(below) == len(cells)):
                found = Header(separator, line, cells)
            if width > 1:
                break
        widest = max(widest, width)
    return found if found and (len(found.names) > 1 or separator == _ONE_COLUMN) else None


def body_of(text: str, header: Header, source: str) -> Iterator[tuple[int, list[str]]]:
    quoted = header.separator != "\t" or _quotes_its_cells(text, header)
    try:
        rows = _rows(text, header.separator, quoted=quoted)
        yield from ((line, cells) for line, cells in rows if line > header.line)
    except csv.Error as error:
        raise invalid(
            f"Line {error.args[0]} of {source} has a quote that is not closed at the end of its "
            'cell. Put the whole text in quotes, and write a quote inside it as "".'
        ) from None


def _quotes_its_cells(text: str, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells; most data sets do not, and a quote is a character there."""
    try:
        spanning = sum("\t" in cell for _, cells in _rows(text, "\t") for cell in cells)
    except csv.Error:
        return False
    if not spanning:
        return True
    # Two stray quotes enclose the cells between them, although every line is a whole row.
    lines = (cells for line, cells in _rows(text, "\t", quoted=False) if line > header.line)
    return any(len(cells) != len(header.names) for cells in lines)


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
