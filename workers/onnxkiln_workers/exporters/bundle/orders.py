"""What the pipeline asks of a producer's process. Each answer is written into the bundle."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.samples import SampleFile
from onnxkiln_workers.exporters.bundle.agreement import Finding, Tensors
from onnxkiln_workers.exporters.bundle.cases import Line
from onnxkiln_workers.exporters.bundle.manifest import Producer


@dataclass(frozen=True)
class HubEntry:
    """What the Hub said of a model. A job asks once: it may be gone when a producer is recalled."""

    commit: str
    sizes: dict[str, int | None]  # of each file; a mirror may state none
    pipeline_tag: str | None
    license: str | None


@dataclass(frozen=True)
class BasePin:
    """An adapter's base, once it was found and allowed."""

    model_id: str  # a Hub id, or a real path
    revision: str | None  # as the adapter names it
    entry: HubEntry | None


@dataclass(frozen=True)
class Pins:
    """What makes every order of a job mean the same files."""

    model: HubEntry | None = None
    base: BasePin | None = None


class ProducerOrder(BaseModel):
    producer: Producer
    # Its revision is a commit, so that every order of a job means the same files.
    request: OptimizeRequest
    bundle: Path
    pins: Pins = Pins()
    samples: Path | None = None
    sample_file: SampleFile | None = None
    # For `rewrite`: this graph alone, whatever lies beside it; its new name; and hints.
    graph: Path | None = None
    file: str = "model.onnx"
    num_heads: int | None = None
    hidden_size: int | None = None

    action: Literal["produce", "measure_noise", "use"] = "produce"
    cases: list[str] = []  # whose noise is measured
    folder: Path = Path()  # that is used
    exact: bool = True  # whether it must generate the source's very tokens


# By case: how far rounding alone moves the source's outputs.
Noise = dict[str, list[tuple[Line, Finding]]]


@dataclass(frozen=True)
class Usage:
    """What came of using a folder as its model card says."""

    lines: list[ParityCase]
    # The snippet's, for the bundle's case of that name.
    outputs: Tensors | None = None
