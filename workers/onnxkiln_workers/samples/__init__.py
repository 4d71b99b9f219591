"""Samples for calibration and the accuracy check: users' files in one form, and a built-in set.

Importing this loads no numpy and no model library, so the API may use it.
"""

from onnxkiln_workers.contract.samples import SampleLimits
from onnxkiln_workers.samples.columns import require_column
from onnxkiln_workers.samples.labels import require_labels
from onnxkiln_workers.samples.reading import built_in, read_samples, read_uploads
from onnxkiln_workers.samples.tensors import arrays_of
from onnxkiln_workers.samples.texts import from_request
from onnxkiln_workers.samples.value import Labels, Samples, id_of, load, save

__all__ = [
    "Labels",
    "SampleLimits",
    "Samples",
    "arrays_of",
    "built_in",
    "from_request",
    "id_of",
    "load",
    "read_samples",
    "read_uploads",
    "require_column",
    "require_labels",
    "save",
]
