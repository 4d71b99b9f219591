"""Split the arrays of .npz files into samples: feeds that a graph takes, one call each."""

from collections.abc import Sequence

import numpy as np

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.cases import Feed
from onnxkiln_workers.exporters.bundle.manifest import Input
from onnxkiln_workers.exporters.onnx_source.probes import counts_rows
from onnxkiln_workers.samples import Samples, arrays_of

# For each kind of input, the kinds of array that it takes. Raw pixels for floats are a mistake.
_KINDS = {"f": "f", "i": "iub", "u": "iub", "b": "iub", "c": "c", "O": "US"}


def feeds_of(samples: Samples, inputs: Sequence[Input]) -> list[Feed]:
    feeds = []
    for file in samples.files:
        try:
            feeds += _split(arrays_of(file), inputs)
        except ValueError as error:
            takes = ", ".join(map(_declared, inputs)) or "no input"
            raise KilnError(
                ErrorCode.INVALID_SAMPLES,
                f"In {file[0][:200]!r}, {error}. The graph takes {takes[:600]}.",
            ) from None
    return feeds


def batch_of(feeds: Sequence[Feed], inputs: Sequence[Input], size: int) -> Feed | None:
    """The first sample and others of its shapes; None unless the graph's batch is free."""
    rows = [item for item in inputs if _has_rows(item) and feeds[0][item.name] is not None]
    if not rows or any(isinstance(i.dims[0], int) or len(feeds[0][i.name]) > 1 for i in rows):
        return None
    alike = [f for f in feeds if all(f[i.name].shape == feeds[0][i.name].shape for i in rows)]
    chosen = [alike[index % len(alike)] for index in range(size)]
    return feeds[0] | {i.name: np.concatenate([feed[i.name] for feed in chosen]) for i in rows}


def _split(arrays: dict[str, np.ndarray], inputs: Sequence[Input]) -> list[Feed]:
    if unknown := sorted(arrays.keys() - {item.name for item in inputs}):
        raise ValueError(f"the array {unknown[0][:100]!r} has the name of no input")
    columns: dict[str, list] = {}
    for item in inputs:
        if item.name in arrays:
            columns[item.name] = _parts(_typed(arrays[item.name], item), item)
        elif item.is_optional:
            columns[item.name] = [None]
        else:
            raise ValueError(f"there is no array for the input {item.name}")
    count = max(map(len, columns.values()))
    if any(len(parts) not in (1, count) for parts in columns.values()):
        counts = ", ".join(f"{name} {len(parts)}" for name, parts in columns.items())
        raise ValueError(
            f"the arrays hold different numbers of samples ({counts}). Give each array a further "
            "first axis that counts the samples"
        )
    return [{n: parts[i % len(parts)] for n, parts in columns.items()} for i in range(count)]


def _parts(array: np.ndarray, item: Input) -> list:
    dims = (None, *item.dims) if item.is_sequence else item.dims
    parts = [array]
    if array.ndim == len(dims) + 1 and not item.has_any_rank:
        parts = [np.asarray(part) for part in array]
    elif array.ndim == len(dims) and _has_rows(item):
        step = dims[0] if isinstance(dims[0], int) and dims[0] else 1
        parts = [array[start : start + step] for start in range(0, len(array), step)]
    if not parts:
        raise ValueError(f"{item.name} holds no sample")
    shape = parts[-1].shape
    sizes = zip(dims, shape, strict=False)
    fits = len(shape) == len(dims) and all(d == s for d, s in sizes if isinstance(d, int))
    if not fits and not item.has_any_rank:
        raise ValueError(f"{item.name} has the shape {list(array.shape)}")
    return [list(map(np.asarray, part)) for part in parts] if item.is_sequence else parts


def _typed(array: np.ndarray, item: Input) -> np.ndarray:
    wanted = np.dtype(item.dtype)
    if array.dtype.kind not in _KINDS.get(wanted.kind, ""):
        raise ValueError(f"{item.name} has the type {array.dtype.name}")
    if wanted.kind == "O":
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    typed = array.astype(wanted)
    if wanted.kind in "iub" and (typed != array).any():
        raise ValueError(f"{item.name} holds numbers that do not fit {wanted.name}")
    return typed


def _has_rows(item: Input) -> bool:
    return bool(item.dims) and counts_rows(item) and not item.is_sequence


def _declared(item: Input) -> str:
    dims = ", ".join("?" if size is None else str(size) for size in item.dims)
    return f"{item.name} ({'string' if item.dtype == 'object' else item.dtype} [{dims}])"
