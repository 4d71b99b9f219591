"""One input to a model, in a form that both PyTorch and the exported graphs can run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.masks import positions_of


@dataclass(frozen=True)
class Decoding:
    """Tokens that a decoder reads in several calls, each on the cache of the calls before it."""

    ids: np.ndarray
    mask: np.ndarray
    # Where each call ends: (5, 6, 9) is a prefill of five tokens, a step, and three tokens at once.
    ends: tuple[int, ...]

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise((0, *self.ends))

    def inputs(self, start: int, end: int) -> Tensors:
        return {
            "input_ids": self.ids[:, start:end].copy(),
            "attention_mask": self.mask[:, :end].copy(),
            "position_ids": positions_of(self.mask)[:, start:end].copy(),
            "cache_position": np.arange(start, end),
        }


@dataclass(frozen=True)
class Case:
    name: str
    # For the whole model or, before a decoding, for its encoder. Empty for a decoder-only model.
    inputs: Tensors = field(default_factory=dict)
    decoding: Decoding | None = None
    # The graph that takes `inputs`.
    file: str = "model.onnx"
    # The graph's names for the inputs that PyTorch names otherwise.
    renamed: dict[str, str] = field(default_factory=dict)
