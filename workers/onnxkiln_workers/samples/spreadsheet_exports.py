"""Tell a table from lines of prose, in a file whose name does not say which it is."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.samples.columns import (
    is_known_name,
    is_number,
)
from onnxkiln_workers.samples.headers import (
    ONE_COLUMN,
    ROWS_TO_JUDGE,
    RULE,
    SEPARATORS,
    are_names,
    body_of,
    declared_separator,
    find_header,
    may_name_text,
    rows_of,
)
from onnxkiln_workers.samples.texts import key_of, lines_of


def is_export(text: str, may_be_one_column: bool) -> bool:
    """Only if it plainly is one. In doubt, each line is a sample, which loses no text."""
    header = find_header(text, may_name_text)
    if header is None:
        return bool(declared_separator(text)) or _has_unknown_header(text)
    names_the_text = "text" in map(str.lower, header.names)
    if header.separator == ONE_COLUMN:
        return may_be_one_column and header.line == 1 and names_the_text
    first = next(islice(lines_of(text), header.line - 1, None)).strip()
    # Such a first line is no sentence, and so a row that does not fit it is a fault.
    is_bare = header.line == 1 and " " not in first
    if is_bare and names_the_text:
        return True
    with suppress(KilnError):
        rows = [cells for _, cells in islice(body_of(text, header, ""), ROWS_TO_JUDGE)]
        fitting = [cells for cells in rows if len(cells) == len(header.names)]
        if not fitting or len(fitting) < len(rows):
            return is_bare and 2 * len(fitting) > len(rows)
        # In prose a space follows the comma, and a spreadsheet writes none.
        if header.separator == "\t" or f"{header.separator} " not in first:
            return True
        return (
            all(map(is_known_name, header.names))
            or all(map(RULE.fullmatch, rows[0]))
            or any(map(_holds_values, zip(*rows, strict=True)))
            # A sentence may begin with that word and a comma.
            or (
                names_the_text and (key_of(header.names[0]) != "text" or " " not in header.names[1])
            )
        )
    return False


def _has_unknown_header(text: str) -> bool:
    """Names on the first line, one of them above numbers, and none that says which is the text."""
    for separator in SEPARATORS:
        rows = [cells for _, cells in islice(rows_of(text, separator, False), ROWS_TO_JUDGE)]
        if len(rows) < 3 or len(rows[0]) < 2 or len(set(map(len, rows))) > 1:
            continue
        if are_names(rows[0]) and not any(map(is_number, rows[0])):
            return any(all(map(is_number, column)) for column in zip(*rows[1:], strict=True))
    return False


def _holds_values(column: Sequence[str]) -> bool:
    """Numbers, or a few classes that repeat."""
    is_words = not any(" " in cell for cell in column)
    return all(map(is_number, column)) or (is_words and 2 * len(set(column)) <= len(column))
