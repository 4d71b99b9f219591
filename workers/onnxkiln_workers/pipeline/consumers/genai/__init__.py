"""The artifact for onnxruntime-genai: its graph, its config, and its check in the engine."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime

from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.exporters.bundle.generation import LOADER, PROMPTING, Prompting
from onnxkiln_workers.exporters.inputs.snippets import SNIPPET
from onnxkiln_workers.passes.engine.rewrite import Form
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.consumers.genai.checks import Checks
from onnxkiln_workers.pipeline.consumers.genai.config import configure, context_of
from onnxkiln_workers.pipeline.consumers.genai.engine import RUNTIME, fetch_engine
from onnxkiln_workers.pipeline.consumers.genai.graph import admit, rewrite
from onnxkiln_workers.pipeline.consumers.genai.usage import Usage
from onnxkiln_workers.pipeline.package.report import requirements
from onnxkiln_workers.pipeline.runtime.graph_files import data_file
from onnxkiln_workers.pipeline.runtime.libraries import NotInstalled
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.targets.genai import ENGINE, ENGINE_RELEASE

__all__ = ["admit", "finish"]


def finish(delivery: Delivery) -> None:
    bundle, report, folder = delivery.bundle, delivery.report, delivery.build.folder
    (graph,), prompting = bundle.manifest.graphs, bundle.read(PROMPTING, Prompting)
    checks, context = Checks(delivery, graph), context_of(prompting)
    trials = checks.trials(context)

    doing(f"rewriting {graph.file} for {ENGINE}")
    form = rewrite(folder, graph, context, report.graphs[0])
    config = configure(folder, graph, form, prompting, report.source.model_type, trials[0].width)
    config.write(folder)
    _account_for_graph(delivery, form)
    delivery.account.costs += config.costs
    usage = Usage(delivery, prompting, config)

    with TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            engine = fetch_engine(delivery.verifier.target, Path(scratch))
        except NotInstalled as error:
            delivery.not_checked_in(RUNTIME, f"It could not be installed ({error}).")
            usage.describe(None)
            doing("checking in onnxruntime")
            stand_in = f"onnxruntime {onnxruntime.__version__}, fed as {ENGINE} feeds"
            delivery.checked_in(stand_in, Parity.of(checks.logits(trials, config, None)))
            return
        doing(f"checking in {ENGINE}")
        report.versions[ENGINE] = ENGINE_RELEASE
        lines = checks.logits(trials, config, engine)
        if Parity.of(lines).passed:
            lines += [*checks.tokens(config, engine), *usage.check(engine)]
    delivery.checked_in(RUNTIME, Parity.of(lines))


def _account_for_graph(delivery: Delivery, form: Form) -> None:
    """What the report said of Optimum's layout either goes, or is marked as such."""
    report, folder, costs = delivery.report, delivery.build.folder, delivery.account.costs
    (folder / LOADER).unlink(missing_ok=True)
    report.notes = [note for note in report.notes if LOADER not in note]
    gone = SNIPPET, LOADER, "generate,"
    report.parity = Parity.of(c for c in report.parity.cases if not c.name.startswith(gone))
    report.requires = requirements(folder, report.graphs, delivery.verifier.target)
    costs.append(
        "The graph takes no position ids and returns the logits of each row's last token alone, "
        "so it scores no prompt and verifies no speculative draft."
    )
    if form.obstacle:
        costs.append(f"The cache is copied at every step and not shared, as {form.obstacle}.")
    if benchmark := report.benchmark:
        path = folder / report.graphs[0].file
        files = (file for file in (path, data_file(path)) if file.exists())
        benchmark.optimized.size_bytes = sum(file.stat().st_size for file in files)
        benchmark.optimized.nodes = report.graphs[0].nodes_after
        report.notes.append(
            "The workloads were timed in onnxruntime, before the graph took the form for "
            f"{ENGINE}. Their times are not the engine's."
        )
