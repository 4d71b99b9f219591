"""JSON Lines, and the JSON list that people give in its place."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from onnxkiln_workers.samples.columns import text_columns
from onnxkiln_workers.samples.refusals import invalid, shown
from onnxkiln_workers.samples.texts import Row

_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*\[[\s\[]*"[^\n]*"\s*[,\]]')
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def read_records(text: str, source: str, one_per_line: bool) -> Iterator[Row]:
    values = _values(text, source)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], list):
        is_pair = one_per_line and [type(item) for item in whole] == [str, str]
        if not is_pair:
            first = [(f"Item {n} of {source}", item) for n, item in enumerate(whole, 1)]
    for place, value in chain(first, values):
        yield place, _texts(value, place)


def is_records(text: str) -> bool:
    """For a file whose name does not say."""
    return bool(_START.match(text))


def _values(text: str, source: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(strict=False)  # A tab or line break inside a text is clear enough.
    end, line, counted = 0, 1, 0
    while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            known = isinstance(error, json.JSONDecodeError)
            cause = f"{error}" if known else "it is nested too deeply, or a number is too long"
            raise invalid(
                f"{source} is not JSON from line {line} on ({cause}). "
                'Write each line as {"text": "..."}.'
            ) from None
        yield f"Line {line} of {source}", value


def _texts(value: Any, place: str) -> list[str]:
    if isinstance(value, dict) and value:
        names = list(value)
        fields = [(f"its {shown(names[n])}", value[names[n]]) for n in text_columns(names, place)]
    elif isinstance(value, list | dict):
        fields = [("an item", item) for item in value]
    else:
        fields = [("it", value)]
    for name, text in fields:
        if not isinstance(text, str | None):
            kind = {list: "a list", dict: "an object", bool: "true or false"}.get(type(text))
            raise invalid(f"{place} is no sample: {name} is {kind or 'a number'}. Give a string.")
    return [text or "" for _, text in fields]
