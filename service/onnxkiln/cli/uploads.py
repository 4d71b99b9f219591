"""The user's files that a command names: samples, and an ONNX model with its external data.

`submit` sends them as they are, and the service reads them under its limits.
"""

import io
import mmap
import os
import re
import zipfile
from pathlib import Path

from onnxkiln.cli.output_folder import real_path
from onnxkiln_workers.reporting.captions import size
from onnxkiln_workers.samples.folders import files_in, reading
from onnxkiln_workers.samples.refusals import invalid
from onnxkiln_workers.samples.value import NamedFile

# An upload is held in memory, and one of this size is a wrong path: a service takes 256 MiB.
_MAX_UPLOAD_BYTES = 2 * 10**9
# A tensor's external data entry as protobuf writes it: the key, then the length of the value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x20])")


def samples_path(text: str) -> Path:
    if not text.strip():  # As a path, it would be the current folder.
        raise invalid("--samples is empty. Give a file or folder, or leave the flag out.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (never raises)


def upload_or_id(text: str) -> NamedFile | str:
    """A folder becomes a zip."""
    path = samples_path(text)
    with reading(path):
        if re.fullmatch("[0-9a-f]{64}", text) and not path.exists():
            return text
        files = dict(files_in(path)) if path.is_dir() else {path.name: path}
        if (total := sum(file.stat().st_size for file in files.values())) > _MAX_UPLOAD_BYTES:
            raise invalid(
                f"The samples take {size(total)}, and `submit` sends {size(_MAX_UPLOAD_BYTES)} at "
                "most. A few hundred are enough."
            )
        if not path.is_dir():
            return _encodable(path.name), path.read_bytes()
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, file in files.items():
                archive.writestr(_encodable(name), file.read_bytes())
        return "folder.zip", packed.getvalue()


def _encodable(name: str) -> str:
    return name.encode(errors="replace").decode()


def data_locations(graph: Path) -> set[str]:
    """The files of external data that a graph names, found without loading it."""
    try:
        with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            spans = [(found.end(), _varint(found[1])) for found in _LOCATION.finditer(content)]
            names = {os.fsdecode(content[start : start + length]) for start, length in spans}
    except (FileNotFoundError, ValueError):  # An empty file cannot be mapped.
        return set()
    return {name for name in names if "\0" not in name}


def data_files(graph: Path) -> set[Path]:
    return {real_path(graph.parent / name) for name in data_locations(graph)}


def _varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(encoded))
