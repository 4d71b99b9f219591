"""Numbers and times, as the templates show them."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from onnxkiln.cli.text import size
from onnxkiln_workers.contract.accuracy import Metric
from onnxkiln_workers.contract.job import Job
from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.reporting.captions import METRIC_LABELS, allowed, basis, measured, outcome

TIMES = "\N{MULTIPLICATION SIGN}"
MINUS = "\N{MINUS SIGN}"
NOTHING = "\N{EN DASH}"


def number(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return NOTHING
    decimals = sum(abs(value) < limit for limit in (100, 10, 1))
    return f"{value:,.{decimals}f}"


def ratio(value: float) -> str:
    return f"{value:.2f}{TIMES}"


def trend(speedup: Interval) -> str:
    """A difference counts only when its whole interval lies on one side of 1."""
    return "good" if speedup.low > 1 else "bad" if speedup.high < 1 else "even"


def scientific(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.1e}".replace("e-0", "e-") if value else "0"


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
    return duration(((job.finished_at or datetime.now(UTC)) - job.started_at).total_seconds())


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


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(value: float, whole: float) -> str:
    """A length in an SVG chart, in percent of its width."""
    return f"{min(max(value / whole, 0), 1):.2%}" if whole else "0%"


def short_name(model_id: str) -> str:
    return model_id.rpartition("/")[2]


def metric_label(metric: Metric) -> str:
    return METRIC_LABELS[metric]


def metric_in_sentence(metric: Metric) -> str:
    label = METRIC_LABELS[metric]
    return label if label[1].isupper() else label.lower()


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(number, ratio, trend, scientific, change, signed, size, share),
        *(duration, run_time, ago, shape, plural, short_name),
        *(metric_label, metric_in_sentence, measured, allowed, basis, outcome),
    )
} | {"count": "{:,}".format}
