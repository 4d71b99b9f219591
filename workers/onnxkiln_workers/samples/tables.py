"""CSV and TSV: the separator, the header, and the rows."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile, zip_longest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.samples.columns import (
    HEADERLESS_ADVICE,
    Record,
    is_known_name,
    is_number,
    matches,
    names_text,
    numbers_in,
    record,
    text_columns,
)
from onnxkiln_workers.samples.refusals import invalid, listed, shown
from onnxkiln_workers.samples.texts import key_of, lines_of, trimmed

csv.field_size_limit(2**31 - 1)  # Ours is the limit that a refusal should name.

# In a table of one column no separator has a meaning, so it gets one that no text holds.
_ONE_COLUMN = "\x1f"
_SEPARATORS = ("\t", ";", ",", "|")
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line.
_MAX_TITLE_ROWS, _ROWS_TO_JUDGE = 10, 100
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


def read_table(text: str, source: str, is_tsv: bool, wanted: str | None) -> Iterator[Record]:
    """Every row, also those that are no sample. `wanted` is the user's text column."""
    if not trimmed(re.sub("[,;]", "", text)):
        return
    header, columns = _header_and_columns(text, source, is_tsv, wanted)
    if len(set(columns)) < len(columns):
        raise invalid(f"{shown(wanted or '')} names one column twice. A pair needs two.")
    names = header.names
    above = takewhile(lambda row: row[0] < header.line, _rows(text, header.separator, False))
    for line, _ in islice(above, bool(_DECLARED.match(text)), None):
        yield Record(f"Line {line} of {source}", reason="above_header")
    for line, cells in body_of(text, header, source):
        place = f"Line {line} of {source}"
        if header.line and cells == names:
            yield Record(place, reason="repeated_header")
        elif header.separator == "|" and all(map(_RULE.fullmatch, cells)):
            yield Record(place, reason="markdown")
        elif fault := _fault(cells, header, columns, is_tsv, bool(wanted)):
            raise invalid(f"{place} {fault}")
        else:
            cells += [""] * (len(names) - len(cells))
            yield record(place, names, columns, cells, bool(wanted))


def _header_and_columns(
    text: str, source: str, is_tsv: bool, wanted: str | None
) -> tuple[Header, tuple[int, ...]]:
    if wanted and (columns := numbers_in(wanted)):
        header = _numbered(text, source, is_tsv, columns)
        if max(columns) >= (width := len(header.names)):
            raise invalid(
                f"{source} has no column {max(columns) + 1}: its first row has {width}. "
                "Give a lower number, or the column's name."
            )
        return header, columns
    named = wanted and find_header(text, lambda cells: all(matches(cells, wanted)))
    if found := named or find_header(text, _may_name_text):
        return found, text_columns(found.names, source, wanted)
    first = next(filter(None, (trimmed(line).strip(",;") for line in lines_of(text))), "")
    raise invalid(
        f"{source} has no header that names {shown(wanted) if wanted else 'its text column'}; it "
        f"begins with {shown(first[:60])}. {HEADERLESS_ADVICE} If each line is a text, name the "
        "file .txt and give no column."
    )


def _numbered(text: str, source: str, is_tsv: bool, columns: Sequence[int]) -> Header:
    """For a table that has no header: one on line 0, with numbers for names."""
    declared = _declared_separator(text)

    def first_rows(separator: str) -> list[tuple[int, list[str]]]:
        rows = _rows(text, separator, strict=False, quoted=separator != "\t")
        return list(islice(rows, bool(declared), _ROWS_TO_JUDGE)) or [(1, [])]

    def agreeing_rows(separator: str) -> int:
        widths = [len(cells) for _, cells in first_rows(separator)]
        return widths.count(widths[0]) if widths[0] > 1 else 0

    separator = declared or ("\t" if is_tsv else max(_SEPARATORS, key=agreeing_rows))
    rows = first_rows(separator)
    _, first = rows[0]
    # Sentences that only happen to hold a separator are one column.
    if not declared and 2 * agreeing_rows(separator) <= len(rows) and max(columns) == 0:
        separator, first = _ONE_COLUMN, [separator.join(first)]
    if all(map(is_known_name, first)) and names_text(first):
        raise invalid(
            f"{source} has a header, with {listed(first)}. Give the column's name: a number is "
            "for a table without a header."
        )
    return Header(separator, 0, [str(number) for number in range(1, len(first) + 1)])


def _fault(
    cells: list[str], header: Header, columns: tuple[int, ...], is_tsv: bool, is_named: bool
) -> str | None:
    """Why a row cannot be read without a guess."""
    names = header.names
    if any(cells[len(names) :]):
        return (
            f"has more cells than the {'header' if header.line else 'first row'}'s {len(names)}. "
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
    is_guessed = not is_named and len(columns) == 1 and key_of(names[columns[0]]) != "text"
    if is_guessed and (name := next(repeated, "")):
        return (
            f"repeats {shown(name)}, so that seems to be a label and no header. {HEADERLESS_ADVICE}"
        )
    return None


def is_export(text: str, may_be_one_column: bool) -> bool:
    """Whether a file whose name does not say so is plainly a table, and not lines of prose."""
    header = find_header(text, _may_name_text)
    if header is None:
        return False
    names_the_text = "text" in map(str.lower, header.names)
    if header.separator == _ONE_COLUMN:
        return may_be_one_column and header.line == 1 and names_the_text
    first = next(islice(lines_of(text), header.line - 1, None)).strip()
    # Such a first line is no sentence, and so a row that does not fit it is a fault.
    is_bare = header.line == 1 and " " not in first
    if is_bare and names_the_text:
        return True
    with suppress(KilnError):
        rows = [cells for _, cells in islice(body_of(text, header, ""), _ROWS_TO_JUDGE)]
        fitting = [cells for cells in rows if len(cells) == len(header.names)]
        if not fitting or len(fitting) < len(rows):
            return is_bare and 2 * len(fitting) > len(rows)
        # In prose a space follows the comma, and a spreadsheet writes none.
        if header.separator == "\t" or f"{header.separator} " not in first:
            return True
        return (
            all(map(is_known_name, header.names))
            or all(map(_RULE.fullmatch, rows[0]))
            or any(all(map(is_number, column)) for column in zip(*rows, strict=True))
            # Unlike a sentence, in which other words stand beside it.
            or (names_the_text and not any(" " in name for name in header.names))
        )
    return False


def are_names(cells: Sequence[str]) -> bool:
    return all(map(_NAME.fullmatch, cells))


def _may_name_text(cells: Sequence[str]) -> bool:
    return are_names(cells) and names_text(cells)


def _declared_separator(text: str) -> str | None:
    declared = _DECLARED.match(text)
    return declared[1] if declared and declared[1] != '"' else None


def find_header(text: str, is_header: _IsHeader) -> Header | None:
    declared = _declared_separator(text)
    separators = [declared] if declared else _SEPARATORS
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
        if (width > widest or widest == 1) and is_header(cells):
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
        rows = islice(
            _rows(text, header.separator, quoted=quoted), bool(_DECLARED.match(text)), None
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
