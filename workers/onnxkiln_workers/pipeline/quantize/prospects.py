"""Whether a precision can help a model at all, told from its graphs before any of them is run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.contract.accuracy import Precision, RequestedPrecision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.passes.quantize.convolutions.kernels import find_kernels, positions_of
from onnxkiln_workers.passes.quantize.weights import find_weights
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph
from onnxkiln_workers.targets import Target

# Of the work. With less, a product twice as fast gains under a seventh.
_LEAST_SHARE = 0.25
_QUANTIZED = ("int8", "int4")
_ON_OTHER_KERNELS = ("onnx", "transformers.js")  # such as TensorRT's or WebGPU's


@dataclass(frozen=True)
class Prospects:
    precisions: list[Precision]  # that are worth building, the highest first
    warnings: tuple[str, ...] = ()


def prospects_of(
    bundle: Bundle, build: Build, wanted: RequestedPrecision, target: Target
) -> Prospects:
    """Raises if a named precision has nothing to lower."""
    if wanted == "fp32" or not bundle.has("accuracy"):
        return Prospects(["fp32"])
    decodes = bool(bundle.read("accuracy", AccuracySet).decoder)
    useful = target.auto_precisions(decodes)
    precisions: list[Precision] = useful if wanted == "auto" else [wanted]
    may_be_faster = wanted in ("auto", *useful) or target.consumer in _ON_OTHER_KERNELS
    warnings = [] if may_be_faster else [_not_faster(wanted, useful, target)]
    quantized = " or ".join(each for each in precisions if each in _QUANTIZED)
    if not quantized or build.error:
        return Prospects(precisions, tuple(warnings))

    work: dict[str | None, float] = defaultdict(float)  # by obstacle
    for graph in bundle.manifest.graphs:
        for obstacle, amount in _work(load_graph(build.folder / graph.file), target):
            work[obstacle] += amount
    share = work[None] / (sum(work.values()) or 1)
    if share >= _LEAST_SHARE:
        return Prospects(precisions, tuple(warnings))
    obstacle = max(filter(None, work), key=work.__getitem__, default=None)
    why = f' The largest part stays in fp32: "{obstacle}"' if obstacle else ""
    reach = f"only {max(share, 0.01):.0%} of the model's work" if share else "none of its weights"
    verdict = f"{quantized} cannot speed this model up, as it applies to {reach}.{why}"
    if wanted == "auto":
        others = [each for each in precisions if each not in _QUANTIZED]
        return Prospects(others, (f"{verdict} So it is not tried.",))
    way_out = " or ".join(each for each in useful if each not in _QUANTIZED)
    if not share:
        raise KilnError(ErrorCode.INVALID_VALUE, f"{verdict} Ask for {way_out}.")
    return Prospects(precisions, (f"{verdict} Unless the file's size matters, ask for {way_out}.",))


def _not_faster(wanted: RequestedPrecision, useful: list[Precision], target: Target) -> str:
    if wanted == "fp16":
        cause = "a CPU computes it in fp32"
    else:
        cause = f"in {target.name} its kernels are made for generating a token at a time"
    return (
        f"{wanted} makes this model's matrices smaller but no faster, as {cause}. "
        f"For speed, ask for {useful[1]} or auto."
    )


def _work(model: ir.Model, target: Target) -> Iterator[tuple[str | None, float]]:
    """For each weight, why it cannot be lowered, and its size times how often it is read."""
    kernels = {kernel.value: kernel for kernel in find_kernels(model, target)}
    yield from ((kernel.obstacle, kernel.work) for kernel in kernels.values())
    positions = positions_of(model.graph)
    for weight in find_weights(model, target):
        if weight.lookups and not weight.products:  # A token reads one row of a table.
            assert weight.value.const_value is not None
            yield weight.obstacle, weight.parameters / weight.value.const_value.shape.numpy()[0]
        elif weight.value not in kernels:
            reads = (positions[node.outputs[0]] for node in weight.value.consumers())
            yield weight.obstacle, weight.parameters * max(reads, default=1)
