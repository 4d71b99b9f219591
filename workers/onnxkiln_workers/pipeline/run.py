"""The stages, joined: from a request to an artifact, or from one graph to its rewritten file."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import Gates
from onnxkiln_workers.contract.orders import Goal, RewriteOrder
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.contract.report import CheckFailed, Report, RewriteReport, Source
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.samples import SampleFile
from onnxkiln_workers.contract.workload_names import require_workload
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.orders import ProducerOrder
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.checkpoint.repository import Repository
from onnxkiln_workers.exporters.resolve import choose_producer, is_optimums_fault, without_trust
from onnxkiln_workers.pipeline.benchmark.measure import (
    Sittings,
    benchmark,
    may_be_slower,
    measure_longer,
)
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.consumers.finish import admit, finish
from onnxkiln_workers.pipeline.consumers.generation_speed import time_generation
from onnxkiln_workers.pipeline.optimize.graphs import optimize
from onnxkiln_workers.pipeline.package.fallbacks import cpu_fallbacks
from onnxkiln_workers.pipeline.package.report import deliver, list_files, report_on, requirements
from onnxkiln_workers.pipeline.package.towers import add_towers
from onnxkiln_workers.pipeline.producer import ProducerProcess
from onnxkiln_workers.pipeline.quantize.builds import quantize
from onnxkiln_workers.pipeline.quantize.prospects import Prospects, prospects_of
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work
from onnxkiln_workers.pipeline.runtime.other_runtimes import oldest_runtime
from onnxkiln_workers.pipeline.runtime.progress import Stages, telling_steps
from onnxkiln_workers.pipeline.runtime.sessions import require_provider
from onnxkiln_workers.pipeline.search import Search, choose, settled
from onnxkiln_workers.pipeline.verify.parity import Verifier
from onnxkiln_workers.reporting.model_card import write_card
from onnxkiln_workers.samples import load, require_labels
from onnxkiln_workers.targets import Target, target_for


def run_pipeline(
    request: OptimizeRequest,
    output: Path,
    scratch: Path,
    emit: Emit,
    samples: Path | None = None,
    base_roots: tuple[Path, ...] | None = None,
    trusted_code: tuple[str, ...] | None = None,
    sample_file: SampleFile | None = None,
    goals: Sequence[Goal] = (),
) -> Report:
    """`output` appears, complete, only on success. Nothing is left in `scratch` either way."""
    goals = goals or [Goal(gates=request.gates or Gates())]
    with _begin(request, scratch, emit) as (stages, bundle):
        if "max_score_drop" in (request.accuracy or ()):
            require_labels(request.accuracy, load(samples) if samples else None)
        repository = open_repository(request, emit, base_roots=base_roots)
        if trusted_code is not None and repository.commit not in trusted_code:
            request = without_trust(repository, request)
        order = ProducerOrder(
            producer=choose_producer(repository, request),
            request=request.model_copy(update={"revision": repository.commit}),
            bundle=bundle.folder,
            pins=repository.pins,
            samples=samples,
            sample_file=sample_file,
        )
        try:
            build, report = _run(order, stages, goals)
        except KilnError as failure:
            if not _may_be_traced(repository, order, failure):
                raise
            bundle = Bundle(bundle.folder.with_name("traced") / "bundle")
            build, report = _run_traced(repository, order, bundle, stages, goals, failure)
        with heavy_work(emit):
            report.fallbacks = cpu_fallbacks(build, request.provider)
            write_card(report, build.folder)
            report.files, report.stage_seconds = list_files(build.folder), stages.so_far()
            deliver(report, build.folder, output)
    return report


def _may_be_traced(repository: Repository, order: ProducerOrder, failure: KilnError) -> bool:
    is_ours_to_choose = order.producer == "optimum" and not order.request.exporter
    return is_ours_to_choose and is_optimums_fault(repository, order.request, failure)


def _run_traced(
    repository: Repository,
    failed: ProducerOrder,
    bundle: Bundle,
    stages: Stages,
    goals: Sequence[Goal],
    failure: KilnError,
) -> tuple[Build, Report]:
    """Where the trace does no better, the job fails as Optimum's export did."""
    for path in failed.bundle.parent.iterdir():
        shutil.rmtree(path)
    bundle.folder.parent.mkdir()
    stages.emit(Log(level="warning", message=f"Tracing the model instead. {failure.message}"))
    request = failed.request.model_copy(update={"exporter": "traced"})
    try:
        changes = {"producer": choose_producer(repository, request), "bundle": bundle.folder}
        order = failed.model_copy(update={**changes, "request": request})
        build, report = _run(order, stages, goals)
    except KilnError as error:
        if error.code in (ErrorCode.ACCURACY_FAILED, ErrorCode.INVALID_WORKLOAD):
            raise
        stages.emit(Log(level="warning", message=f"The trace failed too. {error.message}"))
        raise failure from None
    report.notes.append(f"The model was traced, because Optimum failed on it. {failure.message}")
    return build, report


def rewrite_file(order: RewriteOrder, emit: Emit) -> RewriteReport:
    """The caller gives the target a folder of its own, and moves the files when they are whole."""
    request = OptimizeRequest(
        model_id="/",
        provider=order.provider,
        target=order.consumer,
        min_onnxruntime=order.min_onnxruntime,
        passes=order.passes,
        benchmark=False,
    )
    with _begin(request, order.target.parent, emit) as (stages, bundle):
        lone = ProducerOrder(
            producer="onnx_source",
            request=request,
            bundle=bundle.folder,
            samples=order.samples,
            graph=order.source,
            file=order.target.name,
            num_heads=order.num_heads,
            hidden_size=order.hidden_size,
        )
        try:
            build, report = _run(lone, stages)
        except CheckFailed as failure:  # Its report is not one that `rewrite` prints.
            raise KilnError(failure.code, failure.message) from None
        report.files = list_files(build.folder)
        for path in build.folder.iterdir():
            path.replace(order.target.with_name(path.name))
    return RewriteReport.model_validate(report, from_attributes=True)


@contextmanager
def _begin(request: OptimizeRequest, scratch: Path, emit: Emit) -> Iterator[tuple[Stages, Bundle]]:
    target_for(request)
    require_provider(request.provider)
    stages = Stages(emit)
    stages.enter("resolve")
    scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=scratch) as work, telling_steps(emit):
        yield stages, Bundle(Path(work).absolute() / "bundle")
    stages.finish()


def _run(order: ProducerOrder, stages: Stages, goals: Sequence[Goal] = ()) -> tuple[Build, Report]:
    """The build to deliver. Raises if none may be."""
    request, emit, target = order.request, stages.emit, target_for(order.request)
    producer = ProducerProcess(order, stages.relay)
    bundle = producer.produce()  # It enters the stage `export`, once it has the model.
    admit(bundle, target)
    if any(goal.gates.workload for goal in goals):
        names = [load.workload.name for load in bundle.loads()]
        require_workload([goal.gates for goal in goals], names)
    sittings: dict[Path, Sittings] = {}
    folders = (bundle.folder.with_name(f"build-{number}") for number in count(1))
    shared = heavy_work(emit)
    verifier = Verifier(bundle, target, producer)
    verify = shared(verifier.verify)
    halve = shared(
        lambda base: quantize(bundle, base, Prospects(["fp16"]), target, verify, emit)[0]
    )
    search = Search(
        shared(lambda passes: optimize(bundle, passes, target, next(folders))),
        verify,
        shared(lambda base: quantize(bundle, base, prospects, target, verify, emit)),
        lambda build: benchmark(bundle, build.folder, target, emit, sittings),
        lambda build: may_be_slower(bundle, build.folder, target, emit),
        passes_are_named=request.passes.only is not None,
        halve=halve if target.computes_in_half else None,
        times_unchecked=not target.isolates_sessions,
    )

    def longer(build: Build) -> Build:
        assert build.benchmark is not None
        found = measure_longer(sittings[build.folder], build.benchmark, goals, emit)
        return replace(build, benchmark=found)

    def conclude(builds: list[Build]) -> tuple[Build, Report]:
        chosen = choose(builds)
        report = report_on(chosen, builds, bundle.manifest, target)
        report.stage_seconds = stages.so_far()
        if report.accuracy:
            report.accuracy.sample_file = order.sample_file
        if chosen.error:
            raise CheckFailed(chosen.error.code, chosen.error.message, report)
        for dropped in chosen.dropped:
            emit(Log(level="warning", message=f"Left out {dropped.name}: {dropped.reason}"))
        report.requires = requirements(chosen.folder, report.graphs, target)
        shared(add_towers)(chosen, report, verifier)
        if order.graph is None:
            stages.enter("package")
        shared(finish)(delivery := Delivery(request, chosen, report, verifier))
        time_generation(delivery, goals, emit)
        return chosen, report

    stages.enter("optimize")
    first = search.optimize(request.passes.names(default=bundle.manifest.passes))
    # Only now are constants folded, so that every weight can be found.
    prospects: Prospects = shared(prospects_of)(bundle, first, request.precision, target)
    for warning in prospects.warnings:
        emit(Log(level="warning", message=warning))

    stages.enter("verify")
    base = search.verified(first)
    if not base.parity.passed:
        return conclude([replace(base, error=_disagreement(bundle.manifest.source, base, target))])
    base, builds = search.lowered(base)

    if not choose(builds).error and order.graph is None:
        stages.enter("benchmark")
        builds = settled(search.timed(base, builds), longer) if request.benchmark else builds
    return conclude(builds)


def _disagreement(source: Source, build: Build, target: Target) -> KilnError:
    first = next((case.name for case in build.parity.cases if not case.passed), "")
    if (oldest := oldest_runtime(target)) and first.endswith(oldest.name):
        cause = f"{source.model_id} is not right in {oldest.name}, even before any pass."
        advice = "Ask for a later release, or for another target."
    elif source.format == "onnx":
        cause = f"{source.model_id} differs from its own copy, so no change to it can be checked."
        advice = "Check that onnxruntime gives the same result in every run of it."
    else:
        export = "The trace" if source.exporter == "traced" else "Optimum's export"
        cause = (
            f"{export} of {source.model_id} disagrees with PyTorch before any pass, so "
            "there is no artifact."
        )
        advice = "The report lists every case; check that the task suits the model."
    return KilnError(ErrorCode.PARITY_FAILED, f"{cause} {build.parity.failure} {advice}")
