"""A file of texts: decode it, and read it as lines, a table or JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

from onnxkiln_workers.contract.samples import MAX_COLUMN, LeftOut, SampleFile, SampleLimits
from onnxkiln_workers.samples.columns import Record, doubting_guesses, record, text_columns
from onnxkiln_workers.samples.labels import in_columns
from onnxkiln_workers.samples.refusals import check_count, invalid, shown
from onnxkiln_workers.samples.spreadsheet_exports import is_export
from onnxkiln_workers.samples.tables import FENCE, read_table
from onnxkiln_workers.samples.texts import Row, collect, lines_of, trimmed
from onnxkiln_workers.samples.value import Samples

# With more code pages to choose from, a short file in Windows-1252 is often taken for another.
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 big5 cp932 cp949"
).split()
# Empty rows count as no samples, but take time. A spreadsheet may write a million of them.
_MAX_LINES_PER_SAMPLE = 1000
# Of those that were read. Each record of a JSON file may name its text differently.
_MAX_COLUMNS = 8
_OTHER_FORMATS = {
    "doc docx xls xlsx rtf pdf": "a spreadsheet or a document. Save it as CSV or plain text",
    "gz bz2 xz zst 7z rar zip tar": "an archive, or compressed. Unpack it first",
}
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*\[[\s\[]*"[^\n]*"\s*[,\]]')
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def read_text_file(name: str, data: bytes, limits: SampleLimits, column: str | None) -> Samples:
    source, text = shown(name or "upload"), decoded(name, data)
    check_count(text.count("\n") // _MAX_LINES_PER_SAMPLE, limits)
    text, fences = _unfenced(text)
    records = _records_in(text, PurePosixPath(name).suffix.lower(), source, column)
    cells, columns, left_out = [], dict[str, None](), Counter(markdown=fences)

    def rows() -> Iterator[Row]:
        for one in doubting_guesses(records, source):
            if one.has_text:
                cells.append(one.labels)
                columns.update(dict.fromkeys(one.columns))
                yield one.place, one.texts
            else:
                left_out[one.reason] += 1

    samples = collect(
        rows(), f"The column {shown(column)} of {source}" if column else source, limits
    )
    # JSON can spell half a surrogate pair, which cannot be stored.
    names = [
        n.encode(errors="replace").decode()[:MAX_COLUMN] for n in islice(columns, _MAX_COLUMNS)
    ]
    file = SampleFile(columns=names, left_out=LeftOut(**left_out))
    return replace(samples, labels=tuple(in_columns(cells)), file=file)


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

    # UTF-16 has a NUL in each line end. With fewer, a stray NUL would turn the text into Chinese.
    has_stray_nul = 0 < data.count(b"\0") < data.count(b"\n")
    allowed = [name for name in _ENCODINGS if not (has_stray_nul and name.startswith("utf-16-"))]
    found = chardet.detect(data, include_encodings=allowed, max_bytes=len(data) + 1)
    try:
        # It names none for text that starts like a binary format, as "BMW" does.
        return data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise invalid(
            f"{source} is not text, an image or audio. Save it as CSV or plain text, in UTF-8; "
            "export a Parquet or Arrow table as JSON Lines."
        ) from None


def _records_in(text: str, suffix: str, source: str, column: str | None) -> Iterator[Record]:
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(text):
        return _json_records(text, source, suffix in (".jsonl", ".ndjson"), column)
    # Excel gives its tab-separated files the suffix .txt.
    if column or suffix in (".csv", ".tsv", ".tab") or is_export(text, suffix != ".txt"):
        return read_table(text, source, suffix in (".tsv", ".tab"), column)
    return (
        Record(
            f"Line {number} of {source}", [] if FENCE.fullmatch(line) else [line], reason="markdown"
        )
        for number, line in enumerate(map(trimmed, lines_of(text)), 1)
        if line
    )


def _unfenced(text: str) -> tuple[str, int]:
    """Without the Markdown fences on its first and last line, and their count."""
    first = text.lstrip().partition("\n")[0].strip()
    if opens := bool(FENCE.fullmatch(first)):
        text = text.replace(first, "", 1)  # Every line keeps its number.
    rest, _, last = text.rstrip().rpartition("\n")
    return (rest, opens + 1) if FENCE.fullmatch(last.strip()) else (text, int(opens))


def _json_records(
    text: str, source: str, one_per_line: bool, column: str | None
) -> Iterator[Record]:
    """JSON Lines, or the JSON list that people give in its place."""
    values = json_values(text, source)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], list):
        is_pair = one_per_line and [type(item) for item in whole] == [str, str]
        if not is_pair:
            first = [(f"Item {n} of {source}", item) for n, item in enumerate(whole, 1)]
    for place, value in chain(first, values):
        yield _record(value, place, column)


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


def _record(value: Any, place: str, column: str | None) -> Record:
    if isinstance(value, dict) and value:
        names = list(value)
        columns = text_columns(names, place, column)
        _texts([(f"its {shown(names[n])}", value[names[n]]) for n in columns], place)
        return record(place, names, columns, list(value.values()), bool(column))
    if column and value:
        raise invalid(f"{place} has no fields, and so no {shown(column)}. Give no text column.")
    if isinstance(value, list | dict):
        return Record(place, _texts([("an item", item) for item in value], place))
    return Record(place, _texts([("it", value)], place))


def _texts(fields: list[tuple[str, Any]], place: str) -> list[str]:
    for name, text in fields:
        if not isinstance(text, str | None):
            kind = {list: "a list", dict: "an object", bool: "true or false"}.get(type(text))
            raise invalid(f"{place} is no sample: {name} is {kind or 'a number'}. Give a string.")
    return [text or "" for _, text in fields]
