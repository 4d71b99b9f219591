"""Which columns of a table hold labels or transcripts. What they mean depends on the model."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.samples.refusals import shown
from onnxkiln_workers.samples.texts import trimmed
from onnxkiln_workers.samples.value import LabelKind, Labels, Samples

# In the order in which they are tried. Names come first: numbers may count in another order.
_LABELS = "labeltext labelname labelnames label labels goldlabel truelabel labelid labelids".split()
# In a table without any of the above.
_LIKELY = (
    "classname class classes classid category categories target sentiment intent emotion topic "
    "y score similarity"
).split()
_TRANSCRIPTS = (
    "transcription transcript sentence text normalizedtext rawtext rawtranscription".split()
)
_NOT_THE_TRUTH = ("pred", "model")


def is_label_column(key: str) -> bool:
    return key in _LIKELY or _says_label(key)


def is_transcript_column(key: str) -> bool:
    return key in _TRANSCRIPTS


def cell_of(value: Any) -> str:
    """A JSON value as a table would hold it."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def in_columns(rows: Sequence[Mapping[str, str]]) -> Iterator[Labels]:
    """`rows` are each sample's cells by `key_of` their column."""
    keys = sorted({key for row in rows for key in row})
    named = sorted(filter(_says_label, keys), key=lambda key: [*_LABELS, key].index(key))
    columns: dict[LabelKind, list[str]] = {
        "transcripts": [key for key in _TRANSCRIPTS if key in keys],
        "labels": named or [key for key in _LIKELY if key in keys],
    }
    for kind, chosen in columns.items():
        for key in chosen:
            yield from labels_of(kind, f"the column {shown(key)}", (r.get(key, "") for r in rows))


def labels_of(kind: LabelKind, origin: str, cells: Iterable[str]) -> list[Labels]:
    """None, if every cell is empty."""
    values = tuple(trimmed(cell.encode(errors="replace").decode()) for cell in cells)
    return [Labels(kind, origin, values)] if any(values) else []


def require_labels(bounds: Mapping[Any, float] | None, samples: Samples | None) -> None:
    """Refuse a bound on the scores where no model could have any."""
    if "max_score_drop" not in (bounds or ()) or (samples and samples.labels):
        return
    cause = "these have none" if samples else "only a file or an upload has them"
    unread = "".join(f" {sentence}" for sentence in (samples.unread if samples else ()))
    raise KilnError(
        ErrorCode.INVALID_SAMPLES,
        f"max_score_drop needs samples with labels, and {cause}.{unread} Give a file with a label "
        "column, a folder for each class, or clips with transcripts; if an earlier version "
        "stored them, upload them again. Or leave the bound out.",
    )


def _says_label(key: str) -> bool:
    return key in _LABELS or (
        key.endswith(("label", "labels")) and not key.startswith(_NOT_THE_TRUTH)
    )
