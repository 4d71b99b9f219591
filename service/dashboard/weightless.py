"""An ONNX file without its weights, so that a browser opens a graph of any size at once.

It walks protobuf's wire format, and never reads the bytes that it leaves out.
"""

import mmap
import struct
import zipfile
from pathlib import Path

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

Data = bytes | mmap.mmap


def weightless_graph(archive: Path, name: str) -> bytes:
    with zipfile.ZipFile(archive) as packed:
        entry = packed.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            return _copy(packed.read(entry), 0, entry.file_size, "model")
    with archive.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        skipped = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data, entry.header_offset))
        start = entry.header_offset + skipped
        return _copy(data, start, start + entry.file_size, "model")


def _copy(data: Data, position: int, end: int, message: str) -> bytes:
    kept = bytearray()
    while position < end:
        start = position
        tag, position = _read_varint(data, position)
        number, kind, size = tag >> 3, tag & 7, 0
        if kind == _VARINT:
            _, position = _read_varint(data, position)
        elif kind == _SIZED:
            size, position = _read_varint(data, position)
        else:
            size = _FIXED_BYTES[kind]
        position += size
        heavy = number in _VALUE_FIELDS and size > _MAX_KEPT_BYTES
        if kind == _SIZED and number in _WAYS[message]:
            inner = _copy(data, position - size, position, _WAYS[message][number])
            kept += _varint(tag) + _varint(len(inner)) + inner
        elif message != "tensor" or not (heavy or number in _EXTERNAL_DATA_FIELDS):
            kept += data[start:position]
    return bytes(kept)


def _read_varint(data: Data, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
        if byte < 0x80:
            return value, position


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
