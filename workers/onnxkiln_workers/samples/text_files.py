"""A file of texts: decode it, and read it as lines, a table or JSON."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.records import is_records, read_records
from onnxkiln_workers.samples.refusals import check_count, invalid, shown
from onnxkiln_workers.samples.tables import is_table, read_table
from onnxkiln_workers.samples.texts import Row, collect, lines_of
from onnxkiln_workers.samples.value import Samples

# Only these and Windows-1252 are tried: a short file does not tell one code page from another.
_WIDE_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Accented letters, quotation marks and dashes.
_UTF8 = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Empty rows count as no samples, but take time. A spreadsheet may write a million of them.
_MAX_LINES_PER_SAMPLE = 1000
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0|\{\\rtf|%PDF-": "a spreadsheet or a document. Save it as CSV or plain text",
    rb"PAR1\x15|ARROW1|\xff\xff\xff\xff": "a Parquet or Arrow table. Export it as JSON Lines",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed. Unpack it first",
    rb"7z\xbc\xaf|Rar!\x1a|PK\x03\x04|.{257}ustar[\0 ]": "an archive. Unpack it first",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def read_text_file(name: str, data: bytes, limits: SampleLimits) -> Samples:
    source = shown(name or "upload")
    for signature, verdict in _OTHER_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise invalid(f"{source} is {verdict}.")
    text = re.sub(r"\r\r?\n|\r", "\n", _decode(data, source).removeprefix("\ufeff"))
    check_count(text.count("\n") // _MAX_LINES_PER_SAMPLE, limits)
    return collect(_rows(text, PurePosixPath(name).suffix.lower(), source), source, limits)


def _decode(data: bytes, source: str) -> str:
    from charset_normalizer import from_bytes  # `submit` uses this package, and runs without it.

    # The library judges by how plausible the text looks, and takes odd UTF-8 for Chinese UTF-16.
    wide = b"\0" in data
    if not wide:
        with suppress(UnicodeDecodeError):
            return data.decode()
    encodings = _WIDE_ENCODINGS if wide else ["cp1252", "utf_16"]
    decoded = from_bytes(data, cp_isolation=encodings, preemptive_behaviour=False).best()
    if decoded is None:
        raise invalid(
            f"{source} is not text in UTF-8, UTF-16 or Windows-1252, and no image or audio. "
            "Save it as UTF-8."
        )
    if decoded.encoding == "cp1252" and _UTF8.search(data):
        raise invalid(f"{source} mixes UTF-8 with another encoding. Save all of it as UTF-8.")
    return str(decoded)


def _rows(text: str, suffix: str, source: str) -> Iterator[Row]:
    if suffix in (".jsonl", ".ndjson", ".json") or is_records(text):
        return read_records(text, source, one_per_line=suffix in (".jsonl", ".ndjson"))
    # Excel gives its tab-separated files the suffix .txt.
    if suffix in (".csv", ".tsv", ".tab") or is_table(text, may_be_one_column=suffix != ".txt"):
        return read_table(text, source)
    return ((f"Line {n} of {source}", [line]) for n, line in enumerate(lines_of(text), 1))
