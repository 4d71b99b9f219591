"""What the report says about the precision that was delivered, and about those that were not."""

from collections.abc import Sequence

from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.report import Candidate, Report
from onnxkiln_workers.passes.run import count_operators, opsets_of
from onnxkiln_workers.pipeline.benchmark.slowdown import slowdown
from onnxkiln_workers.pipeline.quantize.builds import Build
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph


def describe(report: Report, builds: Sequence[Build], chosen: Build) -> Report:
    """`report` is that of the fp32 graphs."""
    report.precision, report.benchmark = chosen.precision, chosen.benchmark
    report.accuracy, report.layers = chosen.accuracy, chosen.layers
    if len(builds) > 1:
        report.candidates = [_candidate(build, chosen) for build in builds]
    if chosen.runs is not None and not chosen.runs.passed:
        report.parity = Parity.join(report.parity, chosen.runs)
    if chosen.layers:
        report.graphs = [_recounted(graph, chosen) for graph in report.graphs]
        total = sum(layer.parameters for layer in chosen.layers)
        own = sum(each.parameters for each in chosen.layers if each.precision == chosen.precision)
        if own < total / 2:
            report.notes.append(f"Only {own / total:.0%} of the weights are in {chosen.precision}.")
    return report


def speed_notes(chosen: Build, about_fp32: Sequence[str]) -> Sequence[str]:
    benchmark = chosen.benchmark
    if benchmark and chosen.precision != "fp32" and (cause := slowdown(benchmark)):
        return [
            f"The artifact is slower: {cause}. The request named {chosen.precision}, so it stays."
        ]
    if chosen.precision == "fp32" and about_fp32:
        return about_fp32
    if benchmark and benchmark.speedup.low <= 1 <= benchmark.speedup.high:
        return ["No gain in speed was measured: the difference is within the noise."]
    return []


def _recounted(graph: GraphReport, build: Build) -> GraphReport:
    model = load_graph(build.folder / graph.file)
    operators = count_operators(model)
    counts = {"operators_after": operators, "nodes_after": sum(operators.values())}
    return graph.model_copy(update=counts | {"opsets": opsets_of(model)})


def _candidate(build: Build, chosen: Build) -> Candidate:
    benchmark, reason = build.benchmark, None
    if build.error:
        reason = build.error.message.partition(". Ask for ")[0] + "."
    elif benchmark and build is not chosen:
        cause = slowdown(benchmark)
        reason = f"It is slower: {cause}." if cause else f"It is no faster than {chosen.precision}."
    return Candidate(
        precision=build.precision,
        accuracy=build.accuracy,
        speedup=None if benchmark is None else benchmark.speedup,
        size_bytes=None if benchmark is None else benchmark.optimized.size_bytes,
        delivered=build is chosen and not build.error,
        reason=reason,
    )
