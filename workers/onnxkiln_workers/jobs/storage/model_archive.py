"""An uploaded ONNX model as one zip: checked and packed by the API, unpacked by a worker.

No graph is parsed here. The pipeline reads it, and confines its external data to its folder.
"""

import hashlib
import json
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.job import ModelUpload
from onnxkiln_workers.contract.model_id import UPLOAD_PREFIX, is_graph, model_name, upload_name
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.storage.backends import CHUNK_BYTES, Checkpoint, copy_file
from onnxkiln_workers.samples.folders import is_clutter

OpenFile = tuple[str, IO[bytes]]

# What common file systems take, for one name and with room for the scratch folder's path.
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 768


@dataclass(frozen=True)
class _Member:
    path: str
    size: int
    open: Callable[[], Any]


def pack_model(files: Sequence[OpenFile], archive: Path, settings: Settings) -> ModelUpload:
    """The same files give the same id, whether they come one by one or in a zip."""
    digests = {}
    with _members(files) as sent, zipfile.ZipFile(archive, "w") as packed:
        name, members = _checked(sent, settings)
        for path, member in sorted(members.items()):
            digest = hashlib.sha256()
            with member.open() as source, packed.open(path, "w", force_zip64=True) as target:
                while chunk := source.read(CHUNK_BYTES):
                    digest.update(chunk)
                    target.write(chunk)
            digests[path] = digest.hexdigest()
    content = hashlib.sha256(json.dumps([name, digests]).encode()).hexdigest()
    upload_id = f"{UPLOAD_PREFIX}{content}/{name}"
    return ModelUpload(id=upload_id, count=len(digests), size_bytes=archive.stat().st_size)


def unpack_model(
    archive: Path, parent: Path, request: OptimizeRequest, checkpoint: Checkpoint
) -> Path:
    """The path for the pipeline, which names a model by that path's last part."""
    folder = parent / model_name(request.model_id)
    with zipfile.ZipFile(archive) as packed:
        paths = packed.namelist()
        for path in paths:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with packed.open(path) as source, (folder / path).open("wb") as target:
                copy_file(source, target, checkpoint)
    graph = None if request.subfolder or request.onnx_file else _lone_graph(paths)
    return folder / graph if graph else folder


def _lone_graph(paths: Sequence[str]) -> str | None:
    graphs = list(filter(is_graph, paths))
    has_config = any(PurePosixPath(path).name == "config.json" for path in paths)
    return graphs[0] if len(graphs) == 1 and not has_config else None


@contextmanager
def _members(files: Sequence[OpenFile]) -> Iterator[list[_Member]]:
    if len(files) != 1 or not files[0][0].lower().endswith(".zip"):
        sizes = [file.seek(0, 2) for _, file in files]
        for _, file in files:
            file.seek(0)
        pairs = zip(files, sizes, strict=True)
        yield [_Member(name, size, partial(nullcontext, file)) for (name, file), size in pairs]
        return
    try:
        with zipfile.ZipFile(files[0][1]) as archive:
            # PowerShell ends a folder's name with a backslash.
            named = (e for e in archive.infolist() if not e.filename.endswith(("/", "\\")))
            entries = list(map(_supported, named))
            # zipfile never gives more of an entry than its stated size.
            yield [_Member(e.filename, e.file_size, partial(archive.open, e)) for e in entries]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
        raise _invalid(
            "This is no zip, or a damaged or incomplete one. Make it again, or send the files as a "
            "form; with curl, as -F files=@model.onnx."
        ) from None


def _supported(entry: zipfile.ZipInfo) -> zipfile.ZipInfo:
    if entry.header_offset < 0:  # Bytes are missing, and a file on disk would fail to seek there.
        raise zipfile.BadZipFile
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise _invalid(f"{entry.filename[:200]!r} is a link. Put a copy of its file in the zip.")
    # zipfile cannot bound what the other methods unpack to.
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _invalid("The zip has a password or an unusual compression. Make it with `zip -r`.")
    return entry


def _checked(sent: Sequence[_Member], settings: Settings) -> tuple[str, dict[str, _Member]]:
    """The model's name, and its files by their paths below the one folder that holds them all."""
    members: dict[str, _Member] = {}
    for member in sent:
        if (path := _relative(member.path)) in members:
            raise _invalid(f"{path!r} is there twice. Give each file its path, with its folder.")
        if not is_clutter(path):
            members[path] = member
    folders = {str(folder) for path in members for folder in PurePosixPath(path).parents}
    if both := folders & members.keys():
        raise _invalid(f"{min(both)!r} is both a file and a folder. Rename one of them.")
    size = sum(member.size for member in members.values())
    if len(members) > settings.max_upload_files or size > settings.max_upload_bytes:
        raise KilnError(
            ErrorCode.LIMIT_EXCEEDED,
            f"The model has {len(members):,} files of {size:,} bytes, and the limits are "
            f"{settings.max_upload_files:,} and {settings.max_upload_bytes:,}. Send only the graph "
            "that you need, or raise ONNXKILN_MAX_UPLOAD_FILES or ONNXKILN_MAX_UPLOAD_BYTES.",
        )
    if not any(is_graph(path) and member.size for path, member in members.items()):
        raise _invalid(
            "There is no .onnx file, or it is empty. Send the graph with its external data, or one "
            "zip of their folder."
        )
    top, slash, _ = min(members).partition("/")
    shared = top + slash if slash and all(p.startswith(top + slash) for p in members) else ""
    members = {path.removeprefix(shared): member for path, member in members.items()}
    if graph := _lone_graph(list(members)):
        name = PurePosixPath(graph).name
    else:
        name = top if shared else PurePosixPath(min(filter(is_graph, members))).stem
    return upload_name(name), members


def _relative(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    sizes = [len(part.encode(errors="replace")) + 1 for part in path.parts]
    fits = sizes and max(sizes) <= _MAX_NAME_BYTES and sum(sizes) <= _MAX_PATH_BYTES
    if not (fits and name.isprintable()) or path.is_absolute() or ".." in path.parts:
        raise _invalid(
            f"{name[:200]!r} is no path inside the model's folder. Name each file by a short "
            "relative path without '..', such as onnx/model.onnx."
        )
    return str(path)


def _invalid(message: str) -> KilnError:
    return KilnError(ErrorCode.INVALID_UPLOAD, message)
