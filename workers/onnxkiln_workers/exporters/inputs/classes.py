"""Read users' labels as a classifier's own classes, or as the numbers that a model should give."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from onnxkiln_workers.exporters.bundle.accuracy import Head, Truth

# What people and their tools write for no label, unless the model has a class of that name.
_NO_LABEL = {"", "-1", "-100", "-", "?", "nan", "null", "none", "na", "n/a", "#n/a", "<na>"}
_BITS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}

Truths = list[Truth | None]
Table = Mapping[str, int]


def read_classes(cells: Sequence[str], names: Sequence[str], head: Head) -> Truths | None:
    """None unless every label is one of the model's: a score on the rest would mislead."""
    if head == "number":
        return _numbers(cells)
    names = ("0", "1") if head == "yes or no" else names
    if head == "any classes" and (vectors := _vectors(cells, len(names))):
        return vectors
    tables, used = _tables(tuple(names)), set(map(_key, cells))
    is_signed = (len(names), used - _NO_LABEL) in ((2, {"1"}), (3, {"0", "1"}))
    if is_signed and "-1" in used and "-1" not in tables[0]:
        return None  # Here -1 may well be the negative class.
    for table in tables:
        with suppress(KeyError):
            found = [_classes(cell, table, head == "any classes") for cell in cells]
            return [None if each is None else tuple(sorted(set(each))) for each in found]
    return None


def unknown_first(cells: Sequence[str], names: Sequence[str], head: Head) -> list[str]:
    """The distinct labels, for a message that may have to cut the list."""
    distinct = sorted(set(cells) - {""})
    return sorted(distinct, key=lambda cell: read_classes([cell], names, head) is not None)


@cache
def _tables(names: tuple[str, ...]) -> tuple[Table, Table]:
    """The ways in which labels may name the classes: by name, then by number too."""
    # ImageNet's names list synonyms: "tabby, tabby cat".
    named = _unique(names, lambda name: set(map(_key, name.split(","))))
    named |= _unique(names, lambda name: {_key(name)}) | _unique(names, lambda name: {name})
    numbered = {spelling: n for n in range(len(names)) for spelling in (str(n), f"label {n}")}
    numbered |= _BITS if len(names) == 2 else {}
    # Where the names are numbers themselves, a mix of the two would be a guess.
    return named, numbered if any(map(str.isdigit, named)) else numbered | named


def _unique(names: Sequence[str], spellings: Callable[[str], set[str]]) -> dict[str, int]:
    pairs = [(spelling, n) for n, name in enumerate(names) for spelling in spellings(name)]
    counts = Counter(spelling for spelling, _ in pairs)
    return {spelling: number for spelling, number in pairs if counts[spelling] == 1}


def _classes(cell: str, table: Table, may_be_several: bool) -> list[int] | None:
    for spelling in (cell, _key(cell)):
        if spelling in table:
            return [table[spelling]]
    if _key(cell) in _NO_LABEL:
        return None
    parts = _parts(cell)
    if len(parts) != 1 and not may_be_several:
        raise KeyError(cell)
    if len(parts) == 1 and _key(parts[0]) not in table and may_be_several:
        parts = parts[0].split()
    return [table[part if part in table else _key(part)] for part in parts]


def _parts(cell: str) -> list[str]:
    """Of a list as JSON, Python or numpy print it, or as people type it."""
    if cell.startswith("[") and "," in cell:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return list(map(str, ast.literal_eval(cell)))
    parts = re.split(r"""[,;|]|['"]\s+['"]""", cell.strip("[]"))
    return [text for part in parts if (text := part.strip(" '\""))]


def _vectors(cells: Sequence[str], count: int) -> Truths | None:
    """Where every label is a 0 or a 1 for each class."""
    rows = [[_key(bit) for part in _parts(cell) for bit in part.split()] for cell in cells]
    given = [row for row, cell in zip(rows, cells, strict=True) if cell]
    if any(len(row) != count or {*row} - _BITS.keys() for row in given):
        return None
    ones = [tuple(n for n, bit in enumerate(row) if _BITS[bit]) for row in rows]
    return [each if cell else None for each, cell in zip(ones, cells, strict=True)]


def _numbers(cells: Sequence[str]) -> Truths | None:
    """Here -1 is a number like any other."""
    missing = _NO_LABEL - {"-1", "-100"}
    with suppress(ValueError):
        numbers = [None if _key(c) in missing else _number(c) for c in cells]
        if all(math.isfinite(number or 0) for number in numbers):
            return [None if number is None else (number,) for number in numbers]
    return None


def _key(label: str) -> str:
    """Without letter case and the way in which words are joined; 1.0 and 01 are 1."""
    text = unicodedata.normalize("NFKC", label).casefold().replace("\N{MINUS SIGN}", "-").strip()
    # "1,00" is a number, and "1,0" may be two classes.
    if re.fullmatch(r"[-+]?\d{1,9}(\.0+|,00+)?(e[-+]?00?)?", text):
        return str(int(_number(text)))
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", text).strip()


def _number(text: str) -> float:
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
