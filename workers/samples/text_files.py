"""A file of texts: decode it, and read it as lines, a table or JSON."""

import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from charset_normalizer import from_bytes

from workers.contract.samples import SampleLimits
from workers.samples.records import is_records, read_records
from workers.samples.refusals import invalid, shown
from workers.samples.tables import is_table, read_table
from workers.samples.texts import Row, collect
from workers.samples.value import Samples

# What editors and spreadsheets write. The other code pages cannot be told apart by a short file.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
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
    decoded = from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if decoded is None:
        raise invalid(
            f"{source} is not text in UTF-8, UTF-16 or Windows-1252, and no image or "
            "audio. Save it as UTF-8."
        )
    text = re.sub(r"\r+\n?", "\n", str(decoded).removeprefix("\ufeff"))
    return collect(_rows(text, PurePosixPath(name).suffix.lower(), source), source, limits)


def _rows(text: str, suffix: str, source: str) -> Iterator[Row]:
    if suffix in (".jsonl", ".ndjson", ".json") or is_records(text):
        return read_records(text, source, one_per_line=suffix in (".jsonl", ".ndjson"))
    # Excel gives its tab-separated files the suffix .txt.
    if suffix in (".csv", ".tsv", ".tab") or is_table(text):
        return read_table(text, source)
    return ((f"Line {n} of {source}", [line]) for n, line in enumerate(io.StringIO(text), 1))
