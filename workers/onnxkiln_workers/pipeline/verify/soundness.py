"""What an output of lower precision must share with PyTorch's, however its numbers differ."""

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import HUGE, Expected, Finding

UNJUDGED = Finding(0.0, "Shapes, types and finite values only; the accuracy check judges the rest.")


def soundness(actual: np.ndarray, expected: Expected, may_be_half: bool = False) -> Finding:
    want = expected.values
    if actual.shape != expected.shape:
        return Finding(None, f"its shape is {actual.shape}, not {expected.shape}")
    if actual.dtype != want.dtype and not (may_be_half and actual.dtype == np.float16):
        return Finding(None, f"its type is {actual.dtype}, not {want.dtype}")
    if want.dtype.kind != "f" or not expected.clean or np.isfinite(actual).all():
        return UNJUDGED
    # At a padded position too: NaN survives the multiplication that masks it.
    if np.isnan(actual).any():
        return Finding(None, "it holds NaN")
    is_masked = np.abs(want).max(initial=0) >= HUGE
    return UNJUDGED if is_masked else Finding(None, "it overflows")
