"""Write the artifact's README.md from its report."""

import re
from collections import Counter
from pathlib import Path

import yaml

from onnxkiln_workers.contract.measurements import Benchmark
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import gain
from onnxkiln_workers.reporting.charts import plot_candidates
from onnxkiln_workers.reporting.markdown import plain, table
from onnxkiln_workers.reporting.precision_sections import PLOT_FILE, precision_sections

# The Hub refuses a card whose metadata holds a licence that is not an identifier.
_LICENSE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")


def write_card(report: Report, folder: Path) -> None:
    """The card, and the plot that it shows."""
    (folder / "README.md").write_text(model_card(report), encoding="utf-8")
    if plot := plot_candidates(report.candidates):
        (folder / PLOT_FILE).write_text(plot + "\n", encoding="utf-8")


def model_card(report: Report) -> str:
    source, needs = report.source, report.requires
    assert needs is not None and report.usage is not None
    blocks = [block for graph in report.graphs for block in graph.attention]
    origin = f"commit {plain(source.commit)}" if source.commit else "a local folder"
    opsets = ", ".join(f"{plain(domain)} {version}" for domain, version in needs.opsets.items())
    checked = "" if report.precision == "fp32" else " in fp32, before the precision was lowered"
    lines = [
        _metadata(report),
        f"# {plain(source.model_id)}, optimized for ONNX Runtime",
        "",
        f"Made by onnxkiln from {origin}, for {source.task} in {report.precision}. "
        f"{sum(block.fused for block in blocks)} of {len(blocks)} attention blocks are fused, and "
        f"all {len(report.parity.cases)} comparisons with PyTorch passed{checked}. "
        "`report.json` has the details.",
        "",
        "## Usage",
        "",
        "Run it in this folder.",
        "",
        "```python",
        report.usage.strip(),
        "```",
        "",
        "## Requirements",
        "",
        f"- onnxruntime {needs.min_onnxruntime} or later, with the {needs.provider.upper()} "
        "provider. Other runtimes may not know its operators.",
        *_fallbacks(report),
        f"- Opsets: {opsets}.",
        "- For the snippet: `optimum-onnx` and `transformers`.",
        *(_speed(report, report.benchmark) if report.benchmark else []),
        *precision_sections(report),
        *_notes(report),
        "",
        "## Licence",
        "",
        f"The source's licence applies: {plain(source.license)}."
        if source.license
        else "The source states no licence. Ask its authors before you pass this on.",
    ]
    return "\n".join(lines) + "\n"


def _metadata(report: Report) -> str:
    source = report.source
    data: dict[str, object] = {"library_name": "optimum", "tags": ["onnx", "onnxkiln", source.task]}
    if source.commit:
        data["base_model"] = source.model_id
        if report.precision in ("int8", "int4"):
            data["base_model_relation"] = "quantized"
    if source.license:
        names = source.license.split(", ")
        names = names if all(_LICENSE_ID.fullmatch(name) for name in names) else ["other"]
        data["license"] = names[0] if len(names) == 1 else names
    return f"---\n{yaml.safe_dump(data)}---\n"


def _speed(report: Report, benchmark: Benchmark) -> list[str]:
    device = report.machine.gpu if benchmark.provider == "cuda" else report.machine.cpu
    header = (
        "Workload",
        "Plain, ms",
        "This, ms",
        f"Speed-up ({benchmark.confidence:.0%} interval)",
    )
    rows = [
        (
            r.workload.name,
            f"{r.baseline.p50_ms.value:.2f}",
            f"{r.optimized.p50_ms.value:.2f}",
            gain(r.speedup),
        )
        for r in benchmark.workloads
    ]
    return [
        *("", "## Speed", ""),
        f"Median latency beside Optimum's plain export, on {plain(device or 'the GPU')} with "
        f"{benchmark.threads} threads.",
        *table(header, rows),
    ]


def _fallbacks(report: Report) -> list[str]:
    counts = Counter(fallback.operator for fallback in report.fallbacks)
    nodes = ", ".join(f"{count} {plain(operator)}" for operator, count in counts.most_common())
    return [f"- The CPU provider too, which runs these nodes: {nodes}."] if counts else []


def _notes(report: Report) -> list[str]:
    notes = [f"The pass {p.name} was left out: {p.reason}" for p in report.dropped_passes]
    notes += report.notes
    return ["", "## Notes", "", *(f"- {plain(note)}" for note in notes)] if notes else []
