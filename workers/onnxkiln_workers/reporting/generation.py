"""The words and figures for a timed generation."""

from onnxkiln_workers.contract.measurements import Generation, GenerationTiming, Interval
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import plural, reference


def generation_in(report: Report) -> Generation | None:
    return report.benchmark.generation if report.benchmark else None


def lengths(generation: Generation) -> str:
    new = f"{generation.new_tokens} new tokens"
    given = generation.prompt_tokens
    return new if given is None else f"{new} after a prompt of {plural(given, 'token')}"


def setting(report: Report, generation: Generation) -> str:
    plain = reference(report.source).speed
    return f"{lengths(generation)}, greedy; the artifact and {plain} both in {generation.loader}"


def in_a_line(timing: GenerationTiming) -> str:
    first, rate = timing.first_token_ms.value, timing.tokens_per_second.value
    return f"first token in {first:,.1f} ms, then {rate:,.1f} tokens/s"


def rows(generation: Generation) -> list[tuple[str, str, str]]:
    """Each figure's label, and its value before and after, with its interval."""
    a, b = generation.baseline, generation.optimized
    figures = (
        ("Time to the first token", " ms", a.first_token_ms, b.first_token_ms),
        ("Tokens per second after it", "", a.tokens_per_second, b.tokens_per_second),
        ("Whole generation", " ms", a.total_ms, b.total_ms),
    )
    return [(label, _cell(old, unit), _cell(new, unit)) for label, unit, old, new in figures]


def _cell(figure: Interval, unit: str) -> str:
    return f"{figure.value:,.1f}{unit} ({figure.low:,.1f} to {figure.high:,.1f})"
