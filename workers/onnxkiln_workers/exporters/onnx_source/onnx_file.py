"""Read an ONNX file that anyone may have written, or say what is wrong with it."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from onnxkiln_workers.contract.errors import ErrorCode, KilnError

LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> tuple[ir.Model, set[Path]]:
    """The model, and the files of external data that it reads."""
    proto = _parse(path)
    parts = list(_parts(proto))
    files = {_locate(tensor, path) for tensor in _external(parts)}
    if any(isinstance(part, onnx.SparseTensorProto) for part in parts):
        raise KilnError(
            ErrorCode.UNRUNNABLE_MODEL,
            f"{path.name} stores sparse tensors, which the passes cannot read. Save it with dense "
            "ones; onnxruntime makes them dense when it loads the graph, too.",
        )
    try:
        return ir.serde.deserialize_model(proto), files
    except (ir.serde.SerdeError, ValueError) as error:
        raise _not_onnx(path, "its graph is malformed. Export it again") from error


def data_locations(path: Path) -> set[str]:
    """The files of external data that a graph names, as it spells them. None is checked."""
    external = _external(_parts(_parse(path)))
    return {entry.value for t in external for entry in t.external_data if entry.key == "location"}


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise _not_onnx(path, "it is a folder. Name one .onnx file in it")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise _not_onnx(path, f"it cannot be read ({error.strerror}). Check the path") from error
    if not data:
        raise _not_onnx(path, "it is empty. Download or export it again")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
        # A file cut off between two fields still parses; the opsets come after the graph.
        if proto.graph.output and proto.opset_import:
            return proto
    except DecodeError:
        pass
    if data.startswith(LFS_POINTER):
        raise _not_onnx(path, "it is a Git LFS pointer. Fetch the file with `git lfs pull`")
    raise _not_onnx(
        path,
        "it is truncated, or in another format, such as an archive or a PyTorch checkpoint. "
        "Download it again, or export the model to ONNX",
    )


def _parts(message: Message) -> Iterator[Message]:
    """Down to every tensor, wherever it hides: subgraphs, functions, attributes, sparse tensors."""
    yield message
    if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in [value] if isinstance(value, Message) else value:
                    yield from _parts(item)


def _external(parts: Iterable[Message]) -> list[onnx.TensorProto]:
    return [t for t in parts if isinstance(t, onnx.TensorProto) and t.data_location == t.EXTERNAL]


def _locate(tensor: onnx.TensorProto, model: Path) -> Path:
    """Check that the tensor's bytes lie beside the model, and point it at their real path."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = (model.parent / location.replace("\0", "")).resolve()
    # In the Hub's cache a model and its data are both links into one folder of blobs.
    folders = (model.parent.resolve(), model.resolve().parent)
    escapes = Path(location).is_absolute() or ".." in Path(location).parts
    if escapes or not any(file.is_relative_to(folder) for folder in folders):
        raise _bad_data(model, location, "is outside the model's folder. Put the data beside it")
    if not file.is_file():
        raise _bad_data(model, location, "is missing. Copy it beside the model, under that name")
    try:
        offset = int(entries.get("offset", 0))
        length = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
    except (ValueError, TypeError) as error:
        raise _bad_data(model, location, "is described wrongly. Export the model again") from error
    if not 0 <= offset <= file.stat().st_size - length:
        raise _bad_data(model, location, "is truncated. Download or export it again")
    # Only what was checked stays: another reader might obey a second location, or a base path.
    del tensor.external_data[:]
    for key, value in {"location": file, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return file


def _not_onnx(path: Path, cause: str) -> KilnError:
    return KilnError(ErrorCode.NOT_ONNX, f"{path} is not an ONNX model: {cause}.")


def _bad_data(model: Path, location: str, cause: str) -> KilnError:
    return KilnError(
        ErrorCode.BAD_EXTERNAL_DATA,
        f"{model.name} keeps weights in {location[:200]!r}, which {cause}.",
    )
