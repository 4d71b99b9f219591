"""Translate files saved by transformers 5 into what version 4 reads.

Version 4 ignores a setting that it does not know, and PyTorch and the export then agree on a wrong
model. So each one is translated here, or refused by name.
"""

from onnxkiln_workers.exporters.checkpoint.transformers5.config import (
    settle_output_head,
    translate_config,
)
from onnxkiln_workers.exporters.checkpoint.transformers5.preprocessors import (
    translate_preprocessors,
)
from onnxkiln_workers.exporters.checkpoint.transformers5.version import (
    only_in_version_5,
    saved_by_version_5,
)

__all__ = [
    "only_in_version_5",
    "saved_by_version_5",
    "settle_output_head",
    "translate_config",
    "translate_preprocessors",
]
