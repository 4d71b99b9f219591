"""A file of texts: decode it, and read it as lines, a table or JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.columns import Record, record, text_columns, with_text
from onnxkiln_workers.samples.labels import in_columns
from onnxkiln_workers.samples.refusals import check_count, invalid, shown
from onnxkiln_workers.samples.tables import FENCE, is_table, read_table
from onnxkiln_workers.samples.texts import Row, collect, lines_of, trimmed
from onnxkiln_workers.samples.value import Samples

# With more code pages to choose from, a short file in Windows-1252 is often taken for another.
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 big5 cp932 cp949"
).split()
# Empty rows count as no samples, but take time. A spreadsheet may write a million of them.
_MAX_LINES_PER_SAMPLE = 1000
_OTHER_FORMATS = {
    "doc docx xls xlsx rtf pdf": "a spreadsheet or a document. Save it as CSV or plain text",
    "gz bz2 xz zst 7z rar zip tar": "an archive, or compressed. Unpack it first",
}
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*\[[\s\[]*"[^\n]*"\s*[,\]]')
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def read_text_file(name: str, data: bytes, limits: SampleLimits) -> Samples:
    source, text = shown(name or "upload"), decoded(name, data)
    check_count(text.count("\n") // _MAX_LINES_PER_SAMPLE, limits)
    cells = []

    def rows() -> Iterator[Row]:
        for one in with_text(_records_in(text, PurePosixPath(name).suffix.lower(), source), source):
            cells.append(one.labels)
            yield one.place, one.texts

    samples = collect(rows(), source, limits)
    return replace(samples, labels=tuple(in_columns(cells)))


def decoded(name: str, data: bytes) -> str:
    """With plain line ends."""
    import filetype  # `submit` uses this package, and runs without it or chardet.

    source, extension = shown(name or "upload"), filetype.guess_extension(data)
    for extensions, verdict in _OTHER_FORMATS.items():
        if extension in extensions.split():
            raise invalid(f"{source} is {verdict}.")
    if data.startswith(b"version https://git-lfs"):
        raise invalid(f"{source} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return re.sub(r"\r\r?\n|\r", "\n", _decode(data, source).removeprefix("\ufeff"))


def _decode(data: bytes, source: str) -> str:
    import chardet

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    try:
        # It names none for text that starts like a binary format, as "BMW" does.
        return data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise invalid(
            f"{source} is not text, an image or audio. Save it as CSV or plain text, in UTF-8; "
            "export a Parquet or Arrow table as JSON Lines."
        ) from None


def _records_in(text: str, suffix: str, source: str) -> Iterator[Record]:
    text = _unfenced(text)
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(text):
        return _json_records(text, source, suffix in (".jsonl", ".ndjson"))
    # Excel gives its tab-separated files the suffix .txt.
    if suffix in (".csv", ".tsv", ".tab") or is_table(text, may_be_one_column=suffix != ".txt"):
        return read_table(text, source, is_tsv=suffix in (".tsv", ".tab"))
    lines = ((n, trimmed(line)) for n, line in enumerate(lines_of(text), 1))
    return (Record(f"Line {n} of {source}", [t]) for n, t in lines if not FENCE.fullmatch(t))


def _unfenced(text: str) -> str:
    """Without a Markdown fence as its first or last line. Every line keeps its number."""
    first = text.lstrip().partition("\n")[0].strip()
    if FENCE.fullmatch(first):
        text = text.replace(first, "", 1)
    rest, _, last = text.rstrip().rpartition("\n")
    return rest if FENCE.fullmatch(last.strip()) else text


def _json_records(text: str, source: str, one_per_line: bool) -> Iterator[Record]:
    """JSON Lines, or the JSON list that people give in its place."""
    values = json_values(text, source)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], list):
        is_pair = one_per_line and [type(item) for item in whole] == [str, str]
        if not is_pair:
            first = [(f"Item {n} of {source}", item) for n, item in enumerate(whole, 1)]
    for place, value in chain(first, values):
        yield _record(value, place)


def json_values(text: str, source: str) -> Iterator[tuple[str, Any]]:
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


def _record(value: Any, place: str) -> Record:
    if isinstance(value, dict) and value:
        names = list(value)
        columns = text_columns(names, place)
        _texts([(f"its {shown(names[n])}", value[names[n]]) for n in columns], place)
        return record(place, names, columns, list(value.values()))
    if isinstance(value, list | dict):
        return Record(place, _texts([("an item", item) for item in value], place))
    return Record(place, _texts([("it", value)], place))


def _texts(fields: list[tuple[str, Any]], place: str) -> list[str]:
    for name, text in fields:
        if not isinstance(text, str | None):
            kind = {list: "a list", dict: "an object", bool: "true or false"}.get(type(text))
            raise invalid(f"{place} is no sample: {name} is {kind or 'a number'}. Give a string.")
    return [text or "" for _, text in fields]
