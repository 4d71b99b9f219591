"""Write the artifact's README.md from its report."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from onnxkiln_workers.contract.accuracy import Layer
from onnxkiln_workers.contract.report import Report, Requirements
from onnxkiln_workers.reporting import captions, markdown, targets
from onnxkiln_workers.reporting.charts import plot_candidates
from onnxkiln_workers.reporting.findings import CHOICE_RULE
from onnxkiln_workers.reporting.markdown import plain, table

_PLOT_FILE = "candidates.svg"
# The Hub refuses a card whose metadata holds a licence that is not an identifier.
_LICENSE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")
# A card is read from top to bottom; report.json has every layer.
_MAX_LAYERS = 20
_LIBRARIES = {"transformers.js": "transformers.js", "genai": "onnxruntime-genai"}


def write_card(report: Report, folder: Path) -> None:
    """The card, and the plot that it shows."""
    (folder / "README.md").write_text(model_card(report), encoding="utf-8")
    if plot := plot_candidates(report.candidates, captions.reference(report.source)):
        (folder / _PLOT_FILE).write_text(plot + "\n", encoding="utf-8")


def model_card(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    source, reference = report.source, captions.reference(report.source)
    assert report.requires is not None and report.usage is not None
    yield _metadata(report)
    yield f"# {plain(source.model_id)}, optimized for {targets.TITLES[targets.target_of(report)]}"
    yield _introduction(report)
    yield from ("## Usage", *_usage(report, report.usage))
    yield from ("## Requirements", "\n".join(_requirements(report, report.requires)))
    if costs := targets.costs(report):
        yield from ("## What the target costs", "\n".join(f"- {plain(cost)}" for cost in costs))
    if benchmark := report.benchmark:
        device = plain(captions.device(report, benchmark))
        yield from ("## Speed", f"Median latency beside {reference.speed}, on {device}.")
        yield markdown.workload_table(benchmark, source)
        if benchmark.generation:
            yield markdown.generation_table(report, benchmark.generation)
    if report.accuracy:
        yield from ("## Accuracy", markdown.accuracy_table(report.accuracy, source))
    if report.layers:
        yield from ("## Layers", *_layers(report.layers))
    if report.candidates:
        yield "## Candidates"
        yield f"`auto` tried these. {CHOICE_RULE}"
        if plot_candidates(report.candidates, reference):
            yield f"![The candidates, speed against accuracy]({_PLOT_FILE})"
        yield markdown.candidate_table(report.candidates)
    dropped = [f"The pass {one.name} was left out: {one.reason}" for one in report.dropped_passes]
    if notes := dropped + report.notes:
        yield from ("## Notes", "\n".join(f"- {plain(note)}" for note in notes))
    yield "## Licence"
    if source.license:
        yield f"The source's licence applies: {plain(source.license)}."
    else:
        yield "The source states no licence. Ask its authors before you pass this on."


def _metadata(report: Report) -> str:
    source = report.source
    in_optimum = report.usage_in_optimum or "optimum-onnx" in targets.packages(report)
    library = "optimum" if in_optimum else "onnx"
    data: dict[str, object] = {
        "library_name": _LIBRARIES.get(targets.target_of(report), library),
        "tags": ["onnx", "onnxkiln", *([] if source.task == "unknown" else [source.task])],
    }
    if base := next((each for each in (source, source.base) if each and each.commit), None):
        data["base_model"] = base.model_id
        if report.precision in ("int8", "int4"):
            data["base_model_relation"] = "quantized"
    if source.license:
        names = source.license.split(", ")
        names = names if all(_LICENSE_ID.fullmatch(name) for name in names) else ["other"]
        data["license"] = names[0] if len(names) == 1 else names
    return f"---\n{yaml.safe_dump(data)}---"


def _introduction(report: Report) -> str:
    source = report.source
    local = "an ONNX model" if source.format == "onnx" else "a local folder"
    origin = f"commit {source.commit}" if source.commit else local
    made = f"{origin} ({', '.join(captions.task_and_precision(report))})"
    fused, total = captions.fused_count(report.graphs)
    stage = "" if report.precision == "fp32" else f" {captions.parity_stage(source)}"
    return (
        f"Made by onnxkiln from {plain(made)}. {fused} of {total} attention blocks are fused, and "
        f"all {len(report.parity.cases)} comparisons with {captions.reference(source).parity} "
        f"passed{stage}. `report.json` has the details."
    )


def _usage(report: Report, usage: str) -> Iterator[str]:
    yield "Run it in this folder."
    if report.target and report.target.install:
        yield f"```sh\n{report.target.install}\n```"
    yield f"```{report.target.language if report.target else 'python'}\n{usage.strip()}\n```"
    if report.usage_in_optimum:
        yield targets.IN_OPTIMUM
        yield f"```python\n{report.usage_in_optimum.strip()}\n```"


def _requirements(report: Report, needs: Requirements) -> Iterator[str]:
    if targets.target_of(report) == "onnxruntime":
        yield (
            f"- {targets.runs_on(report)}, with the {needs.provider.upper()} provider. Other "
            "runtimes may not know its operators."
        )
    else:
        yield f"- It needs {targets.runs_on(report)}."
    if nodes := captions.fallback_counts(report):
        yield f"- The CPU provider too, which runs these nodes: {plain(nodes)}."
    opsets = ", ".join(f"{domain} {version}" for domain, version in needs.opsets.items())
    yield f"- Opsets: {plain(opsets)}."
    if checked := targets.checked_in(report):
        yield f"- It was checked in {plain(checked)}."


def _layers(layers: Sequence[Layer]) -> Iterator[str]:
    parts = [(s.precision, f"{s.layers:,}", f"{s.part:.1%}") for s in captions.shares(layers)]
    yield table(("Precision", "Layers", "Share of their weights"), parts)
    if kept := [(one.file, one.name, one.precision, one.reason) for one in layers if one.reason]:
        more = len(kept) - _MAX_LAYERS
        rest = f"; `report.json` has {more:,} more" if more > 0 else ""
        yield f"These were kept at a higher precision{rest}."
        yield table(("File", "Layer", "Precision", "Why"), kept[:_MAX_LAYERS])
