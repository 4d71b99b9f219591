"""A graph's own outputs as a reference, with real positions told from padded ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import MAX_KEPT_VALUES, Tensors, expect
from onnxkiln_workers.exporters.bundle.cases import Case, Output, Reference

Masks = Sequence[np.ndarray]


def reference_of(case: Case, outputs: Tensors, masks: Masks) -> Reference:
    """Of a case of one call. `masks` tell real positions from padded ones, by their shapes."""
    return Reference(case, [(case.name, kept_outputs(case.name, outputs, masks, {}))])


def nan_share(reference: Reference) -> float:
    """Of the values that are compared. An integer made from NaN is no answer, so floats decide."""
    kept = (o.expected for _, outputs in reference.calls for o in outputs.values())
    floats = [each.values for each in kept if each and each.values.dtype.kind == "f"]
    return sum(int(np.isnan(v).sum()) for v in floats) / max(1, sum(v.size for v in floats))


def kept_outputs(
    label: str, outputs: Tensors, masks: Masks, caches: Mapping[str, Masks]
) -> dict[str, Output]:
    """Padded positions are kept apart from the real ones. A cache has masks of its own."""
    kept = {}
    for name, value in outputs.items():
        is_cache, real = name.startswith("present"), _marks(caches.get(name, masks), value)
        limit = MAX_KEPT_VALUES // (len(outputs) if is_cache else 1)
        expected, padded = expect(value, real, limit), None
        if real is not None and not real.all():
            padded = replace(expect(value, real == 0, limit // 8), nan_is_a_value=True)
        line = label, "present" if is_cache else name
        kept[name] = Output(line, replace(expected, nan_is_a_value=True), padded)
    return kept


def _marks(masks: Masks, value: np.ndarray) -> np.ndarray | None:
    for mask in masks:
        if value.ndim == 4 and value.shape[::2] == mask.shape:
            return mask[:, None]
        for layout in (mask, mask.T):
            if value.shape[:2] == layout.shape:
                return layout
    return None
