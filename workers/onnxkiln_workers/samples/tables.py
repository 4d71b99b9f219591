"""The samples of a CSV or TSV file, and the rows that are none."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

from onnxkiln_workers.samples.columns import (
    HEADERLESS_ADVICE,
    Record,
    is_number,
    matches,
    numbers_in,
    record,
    text_columns,
)
from onnxkiln_workers.samples.headers import (
    ONE_COLUMN,
    RULE,
    Header,
    body_of,
    declared_separator,
    find_header,
    may_name_text,
    numbered_header,
    rows_of,
)
from onnxkiln_workers.samples.refusals import invalid, shown
from onnxkiln_workers.samples.texts import key_of, lines_of, trimmed

FENCE = re.compile(r"(`{3,}|~{3,})[\w-]*")  # Markdown's, around what a chat model wrote.


def read_table(text: str, source: str, is_tsv: bool, wanted: str | None) -> Iterator[Record]:
    """Every row, also those that are no sample. `wanted` is the user's text column."""
    if not trimmed(re.sub("[,;]", "", text)):
        return
    header, columns = _header_and_columns(text, source, is_tsv, wanted)
    if len(set(columns)) < len(columns):
        raise invalid(f"{shown(wanted or '')} names one column twice. A pair needs two.")
    names = header.names
    above = takewhile(lambda row: row[0] < header.line, rows_of(text, header.separator, False))
    for line, _ in islice(above, bool(declared_separator(text)), None):
        yield Record(f"Line {line} of {source}", reason="above_header")
    for line, cells in body_of(text, header, source):
        place = f"Line {line} of {source}"
        if header.line and cells == names:
            yield Record(place, reason="repeated_header")
        elif header.separator == "|" and all(map(RULE.fullmatch, cells)):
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
        header = numbered_header(text, source, is_tsv, columns)
        if max(columns) >= (width := len(header.names)):
            raise invalid(
                f"{source} has no column {max(columns) + 1}: its rows have {width}. "
                "Give a lower number, or the column's name."
            )
        return header, columns
    named = wanted and find_header(text, lambda cells: all(matches(cells, wanted)))
    if found := named or find_header(text, may_name_text):
        return found, text_columns(found.names, source, wanted)
    first = next(filter(None, (trimmed(line).strip(",;") for line in lines_of(text))), "")
    raise invalid(
        f"{source} has no header that names {shown(wanted) if wanted else 'its text column'}; it "
        f"begins with {shown(first[:60])}. {HEADERLESS_ADVICE} A .txt file with one text on "
        "each line needs neither."
    )


def _fault(
    cells: list[str], header: Header, columns: tuple[int, ...], is_tsv: bool, is_named: bool
) -> str | None:
    """Why a row cannot be read without a guess."""
    names = header.names
    if not header.line and (len(cells) < len(names) or any(cells[len(names) :])):
        return (
            f"does not have {len(names)} cells, as most rows do. Remove it if it is a title, and "
            f"put quotes around a text that holds {header.separator!r}."
        )
    if any(cells[len(names) :]):
        return (
            f"has more cells than the header's {len(names)}. "
            f"Put quotes around a text that holds {header.separator!r}."
        )
    if len(cells) == 1 and FENCE.fullmatch(cells[0]):
        return "is a Markdown fence with more text below it. Keep only the table."
    if len(cells) <= min(columns) and not all(map(is_number, cells)):
        return "ends before the text column. Put quotes around a text that holds a line break."
    if is_tsv and header.separator == ONE_COLUMN and "\n" in cells[0]:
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
