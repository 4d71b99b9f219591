"""Report on the build that is delivered and on those that were not, and deliver its folder."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from onnxkiln_workers.contract.graphs import GraphReport
from onnxkiln_workers.contract.report import Candidate, FileEntry, Report, Requirements
from onnxkiln_workers.contract.targets import TargetReport
from onnxkiln_workers.exporters.bundle.manifest import Manifest
from onnxkiln_workers.passes.releases import oldest_release, right_from
from onnxkiln_workers.passes.run import describe_result
from onnxkiln_workers.passes.tokens.padding import ZEROED
from onnxkiln_workers.pipeline.benchmark.slowdown import slowdown
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph
from onnxkiln_workers.pipeline.runtime.machine import describe_machine, library_versions
from onnxkiln_workers.reporting.findings import why_passed_over
from onnxkiln_workers.targets import Target


def report_on(chosen: Build, builds: Sequence[Build], manifest: Manifest, target: Target) -> Report:
    return Report(
        created_at=datetime.now(UTC),
        source=manifest.source,
        precision=chosen.precision,
        versions=library_versions() | manifest.versions,
        machine=describe_machine(target.provider),
        graphs=[_graph(graph, chosen) for graph in chosen.graphs],
        dropped_passes=list(chosen.dropped),
        parity=chosen.parity,
        accuracy=chosen.accuracy,
        layers=chosen.layers,
        candidates=[_candidate(build, chosen) for build in builds] if len(builds) > 1 else [],
        benchmark=chosen.benchmark,
        target=TargetReport(name=target.consumer),
        notes=list(dict.fromkeys(_notes(chosen, manifest))),
    )


def requirements(folder: Path, graphs: Sequence[GraphReport], target: Target) -> Requirements:
    opsets: dict[str, int] = {}
    for graph in graphs:
        for domain, version in graph.opsets.items():
            opsets[domain] = max(version, opsets.get(domain, 0))
    floor = oldest_release if target.has_own_operators else right_from  # The former has a bar.
    own = (floor(load_graph(folder / graph.file)) for graph in graphs)
    oldest = f"1.{max(target.oldest_release, *own)}"
    return Requirements(provider=target.provider, opsets=opsets, min_onnxruntime=oldest)


def _notes(build: Build, manifest: Manifest) -> Iterable[str]:
    yield from (*build.notes, *speed_notes(build), *manifest.notes)
    if any(ZEROED in each.changes for graph in build.graphs for each in graph.passes):
        yield (
            "Padded tokens are not computed. Outputs at padded positions other than the first "
            "are zero, so mask them before an argmax over positions."
        )
    if manifest.last_logits:
        yield (
            "`logits` holds the last token alone, (batch, 1, vocabulary), so pad on the left. "
            "The benchmark's baseline computes all tokens' logits."
        )
    total = sum(layer.parameters for layer in build.layers)
    own = sum(layer.parameters for layer in build.layers if layer.precision == build.precision)
    if own < total / 2:
        yield f"Only {own / total:.0%} of the weights are in {build.precision}."


def speed_notes(build: Build) -> list[str]:
    if (benchmark := build.benchmark) is None:
        return []
    if build.precision != "fp32" and (cause := slowdown(benchmark)):
        return [
            f"The artifact is slower: {cause}. The request named {build.precision}, so it stays."
        ]
    if benchmark.speedup.low <= 1 <= benchmark.speedup.high and not slowdown(benchmark):
        return ["No gain in speed was measured: the difference is within the noise."]
    return []


def _graph(graph: GraphReport, build: Build) -> GraphReport:
    lowered = describe_result(load_graph(build.folder / graph.file)) if build.layers else {}
    graph = graph.model_copy(update=lowered, deep=True)
    for fusion in (entry for entry in build.dropped if entry.name == "attention-fusion"):
        for block in (block for block in graph.attention if not block.fused):
            block.reason = f"Attention fusion was left out. {fusion.reason}"
    return graph


def _candidate(build: Build, chosen: Build) -> Candidate:
    benchmark, reason = build.benchmark, None
    if build.error:
        reason = build.error.message.partition(". Ask for ")[0] + "."
    elif benchmark and chosen.benchmark and build is not chosen:
        reason = why_passed_over(benchmark.speedup, chosen.precision, chosen.benchmark.speedup)
        if cause := slowdown(benchmark):
            reason = f"It is slower: {cause}."
    return Candidate(
        precision=build.precision,
        accuracy=build.accuracy,
        speedup=None if benchmark is None else benchmark.speedup,
        size_bytes=None if benchmark is None else benchmark.optimized.size_bytes,
        delivered=build is chosen and not build.error,
        reason=reason,
    )


def list_files(folder: Path) -> list[FileEntry]:
    return [_entry(path, folder) for path in sorted(folder.rglob("*")) if path.is_file()]


def deliver(report: Report, folder: Path, output: Path) -> None:
    """Add the report and move the folder, so that `output` is never seen incomplete."""
    (folder / "report.json").write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A move between file systems is a copy, so it ends beside the target and is renamed there.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as beside:
        Path(shutil.move(folder, beside)).rename(output)


def _entry(path: Path, root: Path) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    name = path.relative_to(root).as_posix()
    return FileEntry(path=name, size_bytes=path.stat().st_size, sha256=digest)
