"""Numbers and times, as the templates show them."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from onnxkiln_workers.contract import digits
from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.reporting import captions, gate_wording, generation, sample_files, targets
from onnxkiln_workers.reporting.captions import plural

MINUS = "\N{MINUS SIGN}"
NOTHING = "\N{EN DASH}"


def number(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return NOTHING
    decimals = sum(abs(value) < limit for limit in (100, 10, 1))
    return f"{value:,.{decimals}f}"


def scientific(value: float | None) -> str:
    return NOTHING if value is None else digits.scientific(value)


def change(after: float, before: float) -> str:
    if not before or abs(after / before - 1) < 0.0005:
        return "same" if before or not after else "new"
    return f"{after / before - 1:+.1%}".replace("-", MINUS)


def signed(count: int) -> str:
    return f"{count:+,}".replace("-", MINUS) if count else "0"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def run_time(job: Job) -> str:
    if job.started_at is None or job.status == "queued":
        return NOTHING
    end = job.finished_at or job.worker_lost_at or datetime.now(UTC)
    return duration((end - job.started_at).total_seconds())


def ago(time: datetime) -> str:
    minutes = int((datetime.now(UTC) - time).total_seconds() // 60)
    if minutes < 60:
        return f"{minutes} min ago" if minutes > 0 else "just now"
    return f"{minutes // 60} h ago" if minutes < 48 * 60 else f"{time:%Y-%m-%d}"


def shape(workload: Workload) -> str:
    if not (lengths := workload.lengths):
        return f"batch of {workload.batch_size}"
    low, high = min(lengths), max(lengths)
    tokens = f"{low} to {high} tokens" if low < high else plural(low, "token")
    cache = f", {workload.cache_length} cached" if workload.cache_length else ""
    return f"{len(lengths)} rows of {tokens}{cache}" if len(lengths) > 1 else tokens + cache


def share(value: float, whole: float) -> str:
    """A length in an SVG chart, in percent of its width."""
    return f"{min(max(value / whole, 0), 1):.2%}" if whole else "0%"


def short_name(model_id: str) -> str:
    return model_id.rpartition("/")[2]


_OWN = (number, scientific, change, signed, share, duration, run_time, ago, shape, short_name)
_CAPTIONS = (
    "allowed artifact_bytes basis device measured metric_in_sentence outcome parity_stage plural "
    "ratio reference score_basis score_cells score_label size span trend"
)
FILTERS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _OWN},
    **{name: getattr(captions, name) for name in _CAPTIONS.split()},
    "gate_figures": gate_wording.gate_figures,
    "outcome_of": gate_wording.outcome_of,
    "undecided_gates": gate_wording.undecided_gates,
    "shortfall": gate_wording.shortfall,
    "how_read": sample_files.how_read,
    "generation_lengths": generation.lengths,
    "generation_line": generation.in_a_line,
    "generation_rows": generation.rows,
    "generation_setting": generation.setting,
    "runs_on": targets.runs_on,
    "checked_in": targets.checked_in,
    "metric_label": captions.METRIC_LABELS.get,
    "known": lambda task: None if task == "unknown" else task,
    "count": "{:,}".format,
}
