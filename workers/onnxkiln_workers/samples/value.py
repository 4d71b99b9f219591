"""Samples in their one normal form, and the zip that holds them."""

import hashlib
import io
import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic import BaseModel, ValidationError

from onnxkiln_workers.contract.samples import SampleFile, SampleKind
from onnxkiln_workers.samples.refusals import invalid

# The zip's first entry. Stored uploads depend on this layout.
_MANIFEST = "onnxkiln-samples.json"

NamedFile = tuple[str, bytes]
LabelKind = Literal["labels", "transcripts"]


@dataclass(frozen=True)
class Labels:
    """The right answers, as the user wrote them."""

    kind: LabelKind
    origin: str  # such as "the column 'label'"
    values: tuple[str, ...]  # for each sample; empty where it has none


@dataclass(frozen=True)
class Samples:
    kind: SampleKind
    # For text one string each, for pairs two.
    texts: tuple[tuple[str, ...], ...] = ()
    # For images, audio and tensors, in the order of their names.
    files: tuple[NamedFile, ...] = field(default=(), repr=False)
    # All that may be their labels, the likeliest first. Only the model can tell.
    labels: tuple[Labels, ...] = ()
    # A sentence on each file that seemed to hold labels, and gave none.
    unread: tuple[str, ...] = ()
    # Not saved: equal samples have one id, from whichever file they came.
    file: SampleFile | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.texts) + len(self.files)

    def packed(self) -> bytes:
        """Equal samples give equal bytes on any machine: no dates, and no compressor's version."""
        names = [name for name, _ in self.files]
        manifest: dict[str, Any] = {"kind": self.kind, "texts": self.texts, "files": names}
        if self.labels or self.unread:  # Other samples keep the id that they always had.
            manifest |= {"labels": list(map(asdict, self.labels)), "unread": self.unread}
        entries = [(_MANIFEST, json.dumps(manifest, ensure_ascii=False).encode())]
        entries += [(_entry(index), data) for index, (_, data) in enumerate(self.files)]
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in entries:
                entry = zipfile.ZipInfo(name)
                entry.create_system = 3  # Otherwise that of the machine.
                archive.writestr(entry, data)
        return buffer.getvalue()


class _Manifest(BaseModel):
    kind: SampleKind
    texts: tuple[tuple[str, ...], ...]
    files: tuple[str, ...]
    labels: tuple[Labels, ...] = ()
    unread: tuple[str, ...] = ()


def id_of(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()


def save(samples: Samples, file: Path) -> str:
    """Returns their id."""
    packed = samples.packed()
    file.write_bytes(packed)
    return id_of(packed)


def load(file: Path | BinaryIO) -> Samples:
    """What `save` wrote. It holds no limit: a zip from elsewhere goes through `read_uploads`."""
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = _Manifest.model_validate_json(archive.read(_MANIFEST))
            names = enumerate(manifest.files)
            files = tuple((name, archive.read(_entry(index))) for index, name in names)
            return Samples(manifest.kind, manifest.texts, files, manifest.labels, manifest.unread)
    except (zipfile.BadZipFile, KeyError, ValidationError):
        raise invalid("The stored samples are damaged. Upload them again.") from None


def _entry(index: int) -> str:
    return f"files/{index}"
