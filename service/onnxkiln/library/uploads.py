"""The user's files that a request names: samples, and an ONNX model with its external data.

`submit` sends them as they are, and the service reads them under its limits.
"""

import io
import mmap
import os
import re
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from onnxkiln_workers.contract import companions
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import is_graph, is_local, real_path, upload_name
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.reporting.captions import size
from onnxkiln_workers.samples.folders import files_in, is_clutter, reading
from onnxkiln_workers.samples.refusals import invalid
from onnxkiln_workers.samples.value import NamedFile

# An upload is held in memory, and one of this size is a wrong path: a service takes 256 MiB.
_MAX_UPLOAD_BYTES = 2 * 10**9
# A tensor's external data entry as protobuf writes it: the key, then the length of the value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x20])")
_COMPANIONS = (
    *("config.json", "modules.json", "[0-9]*_*/config.json", "readme.md"),
    "[0-9]*_*/model.safetensors",  # of a module that follows the graph
    *companions.VOCABULARIES,
    *companions.SETTINGS,
    *companions.OTHERS,
)
_CHECKPOINT_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_OPTIMUM_NAME = re.compile(r"((encoder|decoder|decoder_with_past|text|vision)_)?model[_.-]")


def samples_path(text: str) -> Path:
    if not text.strip():  # As a path, it would be the current folder.
        raise invalid("The samples' path is empty. Give a file or folder, or leave it out.")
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


def model_files(source: Path, request: OptimizeRequest) -> dict[str, Path]:
    """The files to upload, by their paths. None of a checkpoint: that is the server's to read."""
    if not os.path.exists(source):  # noqa: PTH110
        return {}
    try:
        root = real_path(source) if source.is_dir() else source.parent
        found = _folder_files(root, request) if source.is_dir() else _graph_files(source)
        files = {file.relative_to(root).as_posix(): _confined(file, root) for file in found}
    except OSError as error:
        raise _cannot_send(error.filename, f"it cannot be read ({error.strerror})") from None
    # The service names the model after the folder that holds all of its files.
    top = upload_name(root.name)
    return {f"{top}/{_encodable(name)}": file for name, file in sorted(files.items())}


def _graph_files(graph: Path) -> list[Path]:
    if not (is_graph(graph.name) and graph.is_file()):
        return []
    # A config.json in a folder of assorted graphs may describe any of them, or none.
    belongs = _OPTIMUM_NAME.match(graph.name) or _graphs_in(graph.parent) == [graph]
    return [graph, *_data_beside(graph), *(_companions(graph.parent) if belongs else ())]


def source_files(request: OptimizeRequest) -> list[Path]:
    """What a run here reads, and so must not write over: a folder, graphs, and their data."""
    if not is_local(request.model_id):
        return []
    source = Path(request.model_id)
    graphs = _source_graphs(source, request) if source.is_dir() else [source]
    data = (file for graph in graphs for file in data_files(graph))
    return [source / (request.subfolder or ""), *graphs, *data]


def _source_graphs(root: Path, request: OptimizeRequest) -> list[Path]:
    """Those among which a job chooses. A checkpoint has none, unless the request names one."""
    inside = root / (request.subfolder or "")
    graphs = [graph for folder in _searched(root, request) for graph in _graphs_in(folder)]
    weights = {real_path(file) for pattern in _CHECKPOINT_WEIGHTS for file in inside.glob(pattern)}
    is_checkpoint = not request.onnx_file and weights.difference(*map(data_files, graphs))
    return [] if is_checkpoint else graphs


def _searched(root: Path, request: OptimizeRequest) -> set[Path]:
    inside, named = root / (request.subfolder or ""), Path(request.onnx_file or "").parent
    return {inside / named, inside / "onnx" / named}


def _folder_files(root: Path, request: OptimizeRequest) -> list[Path]:
    if not (graphs := _source_graphs(root, request)):
        return []
    data = [file for graph in graphs for file in _data_beside(graph)]
    folders = _searched(root, request)
    folders |= {folder.parent for folder in folders if folder.name == "onnx" and folder != root}
    return [*graphs, *data, *(file for folder in folders for file in _companions(folder))]


def _graphs_in(folder: Path) -> list[Path]:
    named = (file for file in folder.glob("*") if is_graph(file.name) and not is_clutter(file.name))
    return [file for file in named if file.is_file()]


def _companions(folder: Path) -> Iterator[Path]:
    for file in (*folder.glob("*"), *folder.glob("*/*")):
        name = file.relative_to(folder).as_posix().lower()
        patterns = (one for one in _COMPANIONS if one.count("/") == name.count("/"))
        if any(fnmatch(name, one) for one in patterns) and file.is_file():
            yield file


def _data_beside(graph: Path) -> Iterator[Path]:
    for location in map(Path, sorted(data_locations(graph))):
        if location.anchor or ".." in location.parts:
            cause = "outside its folder. Save the graph again with its data beside it"
        elif not (graph.parent / location).is_file():
            cause = "which is missing. Put that file beside the graph"
        else:
            yield graph.parent / location
            continue
        raise KilnError(
            ErrorCode.BAD_EXTERNAL_DATA,
            f"{graph.name} keeps weights in {str(location)[:200]!r}, {cause}.",
        )


def _confined(file: Path, root: Path) -> Path:
    """A link may not lead out of the folder, but for the Hub cache's links to its own blobs."""
    caches = (above.parent / "blobs" for above in root.parents if above.name == "snapshots")
    if not any(real_path(file).is_relative_to(place) for place in (root, *caches)):
        raise _cannot_send(file, "it links to a file outside the model's folder. Copy that in")
    if not os.access(file, os.R_OK):
        raise _cannot_send(file, "it cannot be read. Check its permissions")
    return file


def _cannot_send(file: Path | str, why: str) -> KilnError:
    return KilnError(ErrorCode.INVALID_UPLOAD, f"Cannot upload {file}: {why}.")


def data_locations(graph: Path) -> set[str]:
    """The files of external data that a graph names, found without loading it."""
    try:
        with (
            graph.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            spans = [(found.end(), _varint(found[1])) for found in _LOCATION.finditer(content)]
            names = {os.fsdecode(content[start : start + length]) for start, length in spans}
    except (OSError, ValueError):  # An empty file cannot be mapped. Its reader names the fault.
        return set()
    return {name for name in names if "\0" not in name}


def data_files(graph: Path) -> set[Path]:
    return {real_path(graph.parent / name) for name in data_locations(graph)}


def _varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(encoded))
