"""Tensors by input name, as `numpy.savez` writes them. One file is one call of a graph."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.folders import ZIP_ERRORS, unzipped
from onnxkiln_workers.samples.refusals import check_bytes, check_count, invalid, listed, shown
from onnxkiln_workers.samples.value import NamedFile, Samples

if TYPE_CHECKING:
    import numpy as np

_ADVICE = "Save the inputs by name: numpy.savez('samples.npz', input_ids=..., attention_mask=...)."
# Booleans, numbers and strings, as numpy names them.
_KINDS = "biufcUS"


def is_tensors(name: str, data: bytes) -> bool:
    """A bare .npy counts, so that it is refused with the way out."""
    if name.lower().endswith((".npz", ".npy")):
        return True
    with suppress(*ZIP_ERRORS, NotImplementedError), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {entry.rpartition(".")[2] for entry in archive.namelist()} == {"npy"}
    return False


def checked_tensors(files: Sequence[NamedFile], limits: SampleLimits) -> Samples:
    check_count(len(files), limits)
    total, first = 0, None
    for file in files:
        entries = _entries(file, limits)
        check_bytes(total := total + sum(len(data) for _, data in entries), limits)
        names = sorted(_arrays(file[0], entries))
        if names != (first := first or names):
            raise invalid(
                f"{shown(file[0])} holds {listed(names)}, and {shown(files[0][0])} holds "
                f"{listed(first)}. Give the same inputs in every file."
            )
    return Samples("tensors", files=tuple(files))


def arrays_of(file: NamedFile) -> dict[str, np.ndarray]:
    """By input name, for one of `Samples.files`. Those were held to the limits as they came."""
    return _arrays(file[0], _entries(file, SampleLimits(bytes=1 << 62)))


def _entries(file: NamedFile, limits: SampleLimits) -> list[NamedFile]:
    label = shown(file[0] or "upload")
    if file[0].lower().endswith(".npy"):
        raise invalid(f"{label} is one array without an input's name. {_ADVICE}")
    if not (entries := unzipped(*file, limits)):
        raise invalid(f"{label} holds no array. {_ADVICE}")
    return entries


def _arrays(source: str, entries: Sequence[NamedFile]) -> dict[str, np.ndarray]:
    from numpy.lib.format import read_array

    arrays = {}
    for entry, data in entries:
        name = entry.removesuffix(".npy")
        place = f"{shown(name)} in {shown(source or 'upload')}"
        try:
            array = read_array(io.BytesIO(data), allow_pickle=False)
        except Exception:  # A damaged header gives errors of many kinds, MemoryError too.
            raise invalid(
                f"{place} is damaged, or holds Python objects, as rows of unequal length are. "
                "Save it as an array of numbers or strings."
            ) from None
        if array.dtype.kind not in _KINDS or not array.dtype.itemsize:
            raise invalid(f"{place} has a type that no graph takes. Give numbers or strings.")
        # onnxruntime reads an array's bytes in the machine's order, whatever the array says.
        arrays[name] = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return arrays
