"""The artifact for transformers.js: its layout and snippet, checked in the library itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.exporters.bundle import agreement
from onnxkiln_workers.exporters.bundle.agreement import Expected, Finding, compare, judge
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.consumers.transformers_js.account import costs, restate
from onnxkiln_workers.pipeline.consumers.transformers_js.check import Bounds, check_in
from onnxkiln_workers.pipeline.consumers.transformers_js.layout import lay_out
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model, refuse_misfits
from onnxkiln_workers.pipeline.consumers.transformers_js.node import install_line
from onnxkiln_workers.pipeline.consumers.transformers_js.probes import (
    Answer,
    Probe,
    probes_of,
    run_in_python,
    with_int64_mask,
)
from onnxkiln_workers.pipeline.consumers.transformers_js.snippet import pooling_of, snippet_for
from onnxkiln_workers.pipeline.runtime.libraries import NotInstalled
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.targets.transformers_js import NEWEST

_LAYOUT = "the graphs under onnx/, against those before the layout"
# Two releases quantize an activation to neighbouring steps here and there, which moves the error
# little. A wrong feed multiplies it.
_ROUNDING_MARGIN = 2


def admit(bundle: Bundle) -> None:
    """Right after the export: raises if these graphs cannot suit it."""
    refuse_misfits(bundle)


def finish(delivery: Delivery) -> None:
    bundle, folder, report = delivery.bundle, delivery.build.folder, delivery.report
    doing("laying out the folder")
    model = Model.of(bundle)
    probes, pooling = probes_of(model, bundle), pooling_of(model, bundle)
    graphs = {graph.file: graph for graph in (*model.manifest.graphs, *model.manifest.towers)}
    before = list(run_in_python(folder, graphs, probes, delivery.verifier.target))
    graphs = lay_out(folder, model, delivery.build.precision)
    probes = [with_int64_mask(probe) for probe in probes]

    restate(report, graphs)
    report.usage = snippet_for(model, pooling)
    delivery.account.language, delivery.account.install = "javascript", install_line(NEWEST)
    delivery.account.costs += costs(folder, model, graphs, pooling)
    _check_layout(delivery, graphs, probes, before)

    bounds = _bounds(delivery, probes, before)
    del before
    release_free_memory()
    for version in model.versions:
        runtime = f"transformers.js {version}"
        doing(f"checking in {runtime}")
        try:
            lines = check_in(version, folder, model, report.usage, probes, bounds)
        except NotInstalled as reason:
            delivery.not_checked_in(runtime, f"It could not be installed or started ({reason}).")
        else:
            is_exact = delivery.build.precision == "fp32"
            delivery.checked_in(runtime, Parity.of(lines if is_exact else map(_in_words, lines)))


def _in_words(line: ParityCase) -> ParityCase:
    """Parity's own figures are those of fp32."""
    if not line.passed or not line.error:
        return line
    detail = "In the lower precision, {} where {} is allowed.".format(*line.figures)
    return judge(line.name, line.output, [Finding(0.0, detail)])


def _check_layout(
    delivery: Delivery, graphs: dict[str, Graph], probes: Sequence[Probe], before: Sequence[Answer]
) -> None:
    """This one needs no Node, so the changes to the graphs' inputs never go unchecked."""
    folder, report = delivery.build.folder, delivery.report
    try:
        after = run_in_python(folder, graphs, probes, delivery.verifier.target)
        findings = [
            compare(got[name], _at_the_same_rows(was[name], expected))
            for probe, *answers in zip(probes, after, before, strict=True)
            for wanted, got, was in zip(probe.wanted, *answers, strict=True)
            for name, expected in wanted.items()
        ]
    except (KilnError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no other base.
        findings = [Finding(None, one_line(error).replace(f"{folder}/", ""))]
    findings = findings or [Finding(None, "no case has only inputs that the library gives")]
    parity = Parity.of([judge(_LAYOUT, "all outputs", findings, delivery.bundle.manifest.bound)])
    report.parity = Parity.join(report.parity, parity)
    if not parity.passed:
        raise CheckFailed(
            ErrorCode.PARITY_FAILED,
            f"{report.source.model_id} could not be laid out for transformers.js, so there is no "
            f"artifact. {parity.failure} Ask for another target.",
            report,
        )


def _at_the_same_rows(value: np.ndarray, expected: Expected) -> Expected:
    """Those of real tokens."""
    table = value.reshape(-1, expected.values.shape[1])
    return replace(expected, values=table[expected.rows])


def _bounds(delivery: Delivery, probes: Sequence[Probe], answers: Sequence[Answer]) -> Bounds:
    """How far the same graphs are from the source here shows how far rounding moves them.

    In a lower precision that has no cap: the accuracy check has judged the distance itself.
    """
    manifest, is_exact = delivery.bundle.manifest, delivery.build.precision == "fp32"

    def bound(findings: list[Finding]) -> float:
        worst = max(finding.error or 0.0 for finding in findings)
        own = agreement.bound_for(findings) if is_exact else _ROUNDING_MARGIN * worst
        return max(manifest.bound, own)

    found = [p.findings(answer, manifest.peaks) for p, answer in zip(probes, answers, strict=True)]
    names = {name for each in found for name in each}
    return {name: bound([f for each in found for f in each.get(name, ())]) for name in names}
