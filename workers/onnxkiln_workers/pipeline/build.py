"""A build: a bundle's graphs after some passes and in one precision, with what is known of them."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from onnxkiln_workers.contract.accuracy import Accuracy, Layer, Precision
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.graphs import GraphReport, PassName
from onnxkiln_workers.contract.measurements import Benchmark, Parity
from onnxkiln_workers.contract.report import DroppedPass

Passes = tuple[PassName, ...]


@dataclass(frozen=True)
class Build:
    """Its folder is written once, and is an artifact but for the card and the report."""

    folder: Path
    passes: Passes
    graphs: list[GraphReport]
    dropped: tuple[DroppedPass, ...] = ()
    precision: Precision = "fp32"
    layers: list[Layer] = field(default_factory=list)
    # A stage returns the build with its own finding added.
    parity: Parity = field(default_factory=lambda: Parity.of([]))
    accuracy: Accuracy | None = None
    benchmark: Benchmark | None = None
    notes: tuple[str, ...] = ()
    error: KilnError | None = None  # why it cannot be delivered

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
