"""The main job: join the stages, from a request to an artifact and its report."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.graphs import GraphReport, PassName, Provider
from onnxkiln_workers.contract.measurements import Benchmark, Parity
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.contract.report import CheckFailed, DroppedPass, Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.quiet import quiet
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.source_model import Subject
from onnxkiln_workers.exporters.inputs.trials import plan_accuracy, prepare_accuracy
from onnxkiln_workers.exporters.inputs.workloads import plan_workloads
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.resolve import resolve
from onnxkiln_workers.exporters.optimum.snippet import usage_snippet
from onnxkiln_workers.exporters.resolve import open_repository
from onnxkiln_workers.pipeline.benchmark.choice import choose, time_builds
from onnxkiln_workers.pipeline.benchmark.measure import benchmark
from onnxkiln_workers.pipeline.benchmark.slowdown import keep_fast_passes
from onnxkiln_workers.pipeline.optimize.graphs import optimize_graphs
from onnxkiln_workers.pipeline.package import folder as package
from onnxkiln_workers.pipeline.package import provenance
from onnxkiln_workers.pipeline.package.account import describe, speed_notes
from onnxkiln_workers.pipeline.package.fallbacks import cpu_fallbacks
from onnxkiln_workers.pipeline.quantize.builds import Build
from onnxkiln_workers.pipeline.quantize.plan import build_precisions
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.machine import (
    describe_machine,
    limit_torch_threads,
    memory_limit,
)
from onnxkiln_workers.pipeline.runtime.progress import Stages
from onnxkiln_workers.pipeline.runtime.runner import ExportedModel
from onnxkiln_workers.pipeline.runtime.sessions import require_provider
from onnxkiln_workers.pipeline.search import Sound, keep_sound_passes
from onnxkiln_workers.pipeline.verify.parity import Verifier


def run_pipeline(
    request: OptimizeRequest, output: Path, scratch: Path, emit: Emit, samples: Path | None = None
) -> Report:
    """`output` appears, complete, only on success. Nothing is left in `scratch` either way."""
    require_provider(request.provider)
    limit_torch_threads()
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as work, quiet():
        return _run(request, samples, output, Path(work), emit)


def _run(
    request: OptimizeRequest, samples: Path | None, output: Path, work: Path, emit: Emit
) -> Report:
    provider, passes = request.provider, request.passes.names()
    plain, artifact = work / "plain", work / "artifact"
    stages = Stages(emit)

    with stages.run("resolve"):
        checkpoint = resolve(request, open_repository(request, emit), work / "checkpoint")
        source = checkpoint.source
        at = f" at {source.commit[:12]}" if source.commit else ""
        emit(Log(message=f"{source.model_id}{at}: {source.model_type}, {source.task}"))
        with heavy_work(emit):
            subject = replace(checkpoint.load(), last_logits=request.logits == "last")
        workloads = plan_workloads(subject, request.workloads, memory_limit())
        plan = plan_accuracy(request, subject, samples)

    with stages.run("export"), heavy_work(emit):
        exported = export_model(
            subject.model,
            subject.task,
            plain,
            sentence_head=checkpoint.sentence_head,
            preprocessors=[p for p in (subject.tokenizer, subject.processor) if p is not None],
        )
        package.add_model_files(checkpoint, subject.model, artifact)

    candidate = _Candidate(subject, exported, artifact, provider)
    with stages.run("optimize"), heavy_work(emit):
        candidate.prepare(passes)

    verifier = Verifier(subject, provider)

    def attempt(names: Sequence[PassName]) -> tuple[list[GraphReport], Parity]:
        with heavy_work(emit):
            graphs = candidate.build(names)
            parity = verifier.verify(artifact)
            if parity.passed:
                parity = Parity.join(parity, verifier.verify_usage(artifact))
        return graphs, parity

    def report_on(sound: Sound[list[GraphReport]], *notes: str) -> Report:
        for dropped in sound.dropped:
            emit(Log(level="warning", message=f"Left out {dropped.name}: {dropped.reason}"))
        caveats = provenance.caveats(sound.result, subject.last_logits)
        return Report(
            created_at=datetime.now(UTC),
            source=source,
            precision=request.precision,
            versions=provenance.library_versions(
                provenance.GRAPH_LIBRARIES + provenance.EXPORT_LIBRARIES
            ),
            machine=describe_machine(provider),
            graphs=_blame_dropped_fusion(sound.result, sound.dropped),
            dropped_passes=sound.dropped,
            parity=sound.parity,
            stage_seconds=stages.so_far(),
            notes=list(dict.fromkeys([*notes, *checkpoint.notes, *caveats, *verifier.notes])),
        )

    def lowered(sound: Sound[list[GraphReport]]) -> list[Build]:
        if plan is None:
            return [Build("fp32", artifact)]
        with heavy_work(emit):
            sampler = Sampler(subject, ExportedModel(artifact, provider).input_names)
            prepared = prepare_accuracy(plan, sampler)
            builds = build_precisions(
                request, prepared, plain, artifact, verifier.verify_runs, emit
            )
        if error := (chosen := choose(builds)).error:
            report = describe(report_on(sound, *plan.examples.notes), builds, chosen)
            raise CheckFailed(error.code, error.message, report)
        return builds

    def measure(folder: Path) -> Benchmark:
        return benchmark(subject, plain, folder, workloads, provider, emit)

    with stages.run("verify"):
        sound = keep_sound_passes(passes, attempt)
        if not sound.parity.passed:
            raise CheckFailed(
                ErrorCode.PARITY_FAILED,
                f"Optimum's export of {source.model_id} disagrees with PyTorch before any pass, "
                f"so there is no artifact. {sound.parity.failure} The report lists every case; "
                "check that the task suits the model.",
                report_on(sound),
            )
        builds = lowered(sound)

    with stages.run("benchmark"):
        # The passes are judged in fp32, where a slow precision cannot be laid at their door.
        named = request.passes.only is not None
        timed = keep_fast_passes(sound, attempt, partial(measure, artifact), named=named)
        if timed.sound.passes != sound.passes:
            builds = lowered(timed.sound)
        time_builds(builds, timed.benchmark, measure)
        chosen = choose(builds)
        notes = (*(plan.examples.notes if plan else ()), *speed_notes(chosen, timed.notes))
        report = describe(report_on(timed.sound, *notes), builds, chosen)

    with stages.run("package"), heavy_work(emit):
        shutil.rmtree(plain)
        report.fallbacks = cpu_fallbacks(chosen.folder, provider)
        report.requires = provenance.requirements(report.graphs, provider)
        report.usage = usage_snippet(subject, provider)
        report.files = package.add_card(report, chosen.folder)
        report.stage_seconds = stages.so_far()
        package.deliver(report, chosen.folder, output)
    return report


@dataclass
class _Candidate:
    """The artifact's graphs, built again whenever the check asks for other passes."""

    subject: Subject
    exported: list[Path]
    folder: Path
    provider: Provider
    _prepared: dict[tuple[PassName, ...], list[GraphReport] | Exception] = field(
        default_factory=dict
    )

    def prepare(self, passes: Sequence[PassName]) -> None:
        """Build ahead of the check. A pass that raises is the check's to find and leave out."""
        try:
            self._prepared = {tuple(passes): self.build(passes)}
        except Exception as error:
            self._prepared = {tuple(passes): error}

    def build(self, passes: Sequence[PassName]) -> list[GraphReport]:
        prepared, self._prepared = self._prepared.get(tuple(passes)), {}
        if isinstance(prepared, Exception):
            raise prepared
        subject = self.subject
        return prepared or optimize_graphs(
            self.exported, self.folder, passes, subject.config, self.provider, subject.last_logits
        )


def _blame_dropped_fusion(
    graphs: list[GraphReport], dropped: list[DroppedPass]
) -> list[GraphReport]:
    for fusion in (entry for entry in dropped if entry.name == "attention-fusion"):
        for block in (block for graph in graphs for block in graph.attention):
            block.reason = f"Attention fusion was left out. {fusion.reason}"
    return graphs
