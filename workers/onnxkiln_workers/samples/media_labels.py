"""The labels of images and clips: in a table among them, in a file beside each, or their folders.

The manifests of Hugging Face folders, Common Voice, NeMo, LibriSpeech and LJSpeech are such tables.
None of this refuses an upload, as images and clips serve without labels.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.samples.headers import are_names, body_of, find_header
from onnxkiln_workers.samples.labels import (
    cell_of,
    in_columns,
    is_label_column,
    is_transcript_column,
    labels_of,
)
from onnxkiln_workers.samples.refusals import invalid, shown
from onnxkiln_workers.samples.text_files import decoded, json_values
from onnxkiln_workers.samples.texts import key_of, lines_of, tidy_name, trimmed
from onnxkiln_workers.samples.value import LabelKind, NamedFile, Samples

_BESIDE = (".txt", ".lab", ".cls")
_JSON = (".jsonl", ".ndjson", ".json")
# With those that cannot be read, so that they get a note.
_TABLES = (".csv", ".tsv", ".txt", *_JSON, ".parquet", ".xlsx", ".xls")
_PROSE = re.compile(r"readme|licen[cs]e|notice|dataset_info", re.IGNORECASE)
_FILE_COLUMNS = (
    "filename file filepath path audiofilepath audiopath audiofile wavfilename audio wav clip "
    "imagepath imagefile imagename image img imageid id name"
).split()
# In a list without a header, between the file's name and the rest.
_AFTER_THE_NAME = (r"([|\t])", "([,;])", "( )")
_MAX_UNREAD, _MAX_ROWS = 3, 200_000

# A file's name as a table gives it, and the row's cells by `key_of` their column.
_Entry = tuple[str, dict[str, str]]
_UNNAMED = ""  # the column of a list without a header


def with_labels(media: Samples, others: Sequence[NamedFile]) -> Samples:
    """`others` are the files that came with them."""
    names = _Names([name for name, _ in media.files])
    rows: list[dict[str, str]] = [{} for _ in media.files]
    unread = []
    for name, data in others:
        path = PurePosixPath(name)
        try:
            if path.suffix.lower() in _BESIDE and (beside := names.beside(path)):
                for number in beside:
                    rows[number][_UNNAMED] = " ".join(decoded(name, data).split())
            elif path.suffix.lower() in _TABLES and not _PROSE.match(path.name):
                _fill(rows, names, path, decoded(name, data))
        except KilnError as error:
            unread.append(error.message)
    kind: LabelKind = "transcripts" if media.kind == "audio" else "labels"
    folders = [PurePosixPath(name).parts[:-1] or ("",) for name, _ in media.files]
    found = [
        *(each for each in in_columns(rows) if each.kind in (kind, "labels")),
        *labels_of(kind, "the text files", (row.get(_UNNAMED, "") for row in rows)),
        *labels_of("labels", "the folders' names", (parts[-1] for parts in folders)),
    ]
    if any(len(parts) > 1 for parts in folders):
        found += labels_of("labels", "the top folders' names", (parts[0] for parts in folders))
    if (more := len(unread) - _MAX_UNREAD) > 0:
        unread[_MAX_UNREAD:] = [f"{more:,} more files gave no labels."]
    return replace(media, labels=tuple(found), unread=tuple(unread))


class _Names:
    """Finds a sample by its path, or by an end of it that no other has; its suffix is optional."""

    def __init__(self, names: Sequence[str]) -> None:
        self._whole: dict[str, set[int]] = defaultdict(set)
        self._by_end: dict[str, set[int]] = defaultdict(set)
        for number, name in enumerate(map(str.casefold, names)):
            for spelling in (name, posixpath.splitext(name)[0]):
                self._whole[spelling].add(number)
                for end in _ends(spelling):
                    self._by_end[end].add(number)

    def beside(self, file: PurePosixPath) -> set[int]:
        """a.txt, a.wav.txt and a.normalized.txt all belong to a.wav."""
        stem = posixpath.splitext(str(file).casefold())[0]
        return self._whole.get(stem) or self._whole.get(posixpath.splitext(stem)[0], set())

    def find(self, name: str, table: PurePosixPath) -> int | None:
        name = posixpath.normpath(tidy_name(trimmed(name))).casefold()
        near = self._whole.get(
            posixpath.normpath(posixpath.join(str(table.parent).casefold(), name))
        )
        # A manifest may hold paths of another machine. But dog/1.jpg is not cat/1.jpg.
        shorter = (self._whole.get(end) for end in _ends(name))
        found = near or self._by_end.get(name) or next(filter(None, shorter), set())
        return next(iter(found)) if len(found) == 1 else None


def _ends(path: str) -> list[str]:
    """The longest first."""
    parts = path.split("/")[-8:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _fill(rows: list[dict[str, str]], names: _Names, table: PurePosixPath, text: str) -> None:
    source, is_used = shown(str(table)), False
    if max(text.count("\n"), text.count("{")) > _MAX_ROWS:
        raise invalid(f"{source} has over {_MAX_ROWS:,} rows. Keep those of the samples.")
    for name, cells in list(_entries(text, names, table)):
        cells = {key: cell for key, cell in cells.items() if _is_wanted(key) and trimmed(cell)}
        if cells and (number := names.find(name, table)) is not None:
            rows[number], is_used = cells | rows[number], True
    if not is_used:
        raise invalid(
            f"{source} gives none of the files a label. A table needs the column file_name, with "
            "their paths, and the column label or transcription."
        )


def _entries(text: str, names: _Names, table: PurePosixPath) -> Iterator[_Entry]:
    source = shown(str(table))
    if table.suffix.lower() in _JSON:
        values = (value for _, value in json_values(text, source))
        for item in (item for v in values for item in (v if isinstance(v, list) else [v])):
            if isinstance(item, dict):
                yield from _in_record({key: cell_of(value) for key, value in item.items()})
    elif header := find_header(text, _names_a_file):
        for _, cells in body_of(text, header, source):
            if any(cells[len(header.names) :]):
                raise invalid(
                    f"In {source}, the row of {shown(cells[0])} has more cells than the header. "
                    f"Put quotes around a text that holds {header.separator!r}."
                )
            yield from _in_record(dict(zip(header.names, cells, strict=False)))
    else:
        yield from _in_list(text, names, table)


def _in_list(text: str, names: _Names, table: PurePosixPath) -> Iterator[_Entry]:
    """Lines that begin with a file's name, as in LibriSpeech and LJSpeech."""
    for line in map(trimmed, lines_of(text)):
        splits = (re.split(between, line, maxsplit=1) for between in _AFTER_THE_NAME)
        found = (s for s in splits if s[1:] and names.find(s[0].strip('"'), table) is not None)
        for name, between, rest in islice(found, 1):
            if between in ",;\t" and between in re.sub('"[^"]*"', "", rest):
                raise invalid(
                    f"{shown(str(table))} has several columns and no header that names them. "
                    "Call them file_name, and label or transcription."
                )
            # LJSpeech has each text twice, the second time with its numbers in words.
            yield name.strip('"'), {_UNNAMED: rest.rstrip("|").rpartition("|")[2].strip(' "')}


def _in_record(record: dict[str, str]) -> Iterator[_Entry]:
    """Without a column for the file, it is a JSON object that maps names to labels."""
    cells = {key_of(name): cell for name, cell in record.items() if key_of(name)}
    if key := next((key for key in _FILE_COLUMNS if key in cells), None):
        yield cells[key], cells
    else:
        yield from ((name, {_UNNAMED: cell}) for name, cell in record.items())


def _names_a_file(cells: Sequence[str]) -> bool:
    return (
        len(cells) > 1 and are_names(cells) and any(key_of(cell) in _FILE_COLUMNS for cell in cells)
    )


def _is_wanted(key: str) -> bool:
    return key == _UNNAMED or is_label_column(key) or is_transcript_column(key)
