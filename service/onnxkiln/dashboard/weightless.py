"""An ONNX file without its weights, so that a browser opens a graph of any size at once.

It walks protobuf's wire format, and never reads the bytes that it leaves out.
"""

import io
import struct
import zipfile
from typing import IO

# Shapes, axes and scales stay visible.
_MAX_KEPT_BYTES = 1024
# For each message on the way to a tensor: the fields that lead on, by their numbers in onnx.proto.
_WAYS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}
_VALUE_FIELDS = {4, 5, 7, 9, 10, 11}
_EXTERNAL_DATA_FIELDS = {13, 14}
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# A zip entry's local header ends with the lengths of the two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


def weightless_graph(archive: IO[bytes], name: str) -> bytes:
    with zipfile.ZipFile(archive) as packed:
        entry = packed.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            return _copy(io.BytesIO(packed.read(entry)), entry.file_size, "model")
    # Not through zipfile, whose `seek` reads all that it passes.
    archive.seek(entry.header_offset)
    archive.seek(sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    return _copy(archive, entry.file_size, "model")


def _copy(file: IO[bytes], left: int, message: str) -> bytes:
    kept = bytearray()
    while left > 0:
        tag, head = _read_varint(file)
        number, kind, size = tag >> 3, tag & 7, 0
        if kind in (_VARINT, _SIZED):
            value, spelled = _read_varint(file)
            head, size = head + spelled, value if kind == _SIZED else 0
        else:
            size = _FIXED_BYTES[kind]
        left -= len(head) + size
        heavy = number in _VALUE_FIELDS and size > _MAX_KEPT_BYTES
        if kind == _SIZED and number in _WAYS[message]:
            inner = _copy(file, size, _WAYS[message][number])
            kept += _varint(tag) + _varint(len(inner)) + inner
        elif message == "tensor" and (heavy or number in _EXTERNAL_DATA_FIELDS):
            file.seek(size, io.SEEK_CUR)
        else:
            kept += head + file.read(size)
    return bytes(kept)


def _read_varint(file: IO[bytes]) -> tuple[int, bytes]:
    """Its value, and its bytes."""
    spelled = file.read(1)
    value = spelled[0] & 0x7F
    while spelled[-1] & 0x80:
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << 7 * len(spelled)
        spelled += bytes([byte])
    return value, spelled


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
