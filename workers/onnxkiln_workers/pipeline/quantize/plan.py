"""The precisions that a request is built in."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.quantize.builds import Build, build_candidates
from onnxkiln_workers.pipeline.quantize.mixed_precision import Quantizer
from onnxkiln_workers.pipeline.runtime.runner import graph_files
from onnxkiln_workers.targets import TARGETS


def build_precisions(
    request: OptimizeRequest,
    samples: AccuracySet,
    plain: Path,
    fp32: Path,
    verify_runs: Callable[[Path], Parity],
    emit: Emit,
) -> list[Build]:
    target, wanted = TARGETS[request.provider], request.precision
    decodes = samples.decoder is not None
    precisions = target.auto_precisions(decodes) if wanted == "auto" else [wanted]
    # The fp32 artifact has passed parity, and is quicker; but it cannot be its own reference.
    reference = plain if "fp32" in precisions else fp32
    graphs = tuple(
        Graph(path.name, "decoder" if path.name.startswith("decoder") else "model", ())
        for path in graph_files(fp32)
    )
    with TemporaryDirectory(dir=fp32.parent) as scratch:
        quantizer = Quantizer(samples, fp32, reference, graphs, target, Path(scratch), emit)
        return build_candidates(precisions, fp32, quantizer, verify_runs, emit)
