"""Hold a new request to this service's limits. A stored one is never held to them again."""

from collections.abc import Iterator
from itertools import islice

from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings, variable
from onnxkiln_workers.contract.validation import MAX_MISTAKES, FieldError, InvalidInput


def check_limits(request: OptimizeRequest, settings: Settings) -> None:
    found = (
        FieldError(
            field=field,
            code=ErrorCode.LIMIT_EXCEEDED,
            message=f"{field} has {amount:,} {unit}, and the limit is {limit:,}. "
            f"Use fewer, or raise {variable(setting)}.",
        )
        for field, amount, unit, setting in _amounts(request)
        if amount > (limit := getattr(settings, setting))
    )
    if mistakes := list(islice(found, MAX_MISTAKES)):
        raise InvalidInput(mistakes)


def _amounts(request: OptimizeRequest) -> Iterator[tuple[str, int, str, str]]:
    """(the field, how much it has, of what, the setting that limits it)"""
    workloads = request.workloads or []
    yield "workloads", len(workloads), "entries", "max_workloads"
    for index, workload in enumerate(workloads):
        field = f"workloads[{index}]"
        rows = workload.batch_size or len(workload.lengths or ())
        longest, cached = max(workload.lengths or [1]), workload.cache_length
        yield field, rows, "rows", "max_batch_size"
        yield field, longest, "tokens in a row", "max_length"
        yield field, cached, "tokens in its cache", "max_length"
        tokens = rows * (longest + cached)
        yield field, tokens, "tokens with padding and cache", "max_workload_tokens"
    if isinstance(request.samples, list):
        yield "samples", len(request.samples), "entries", "max_samples"
        for index, sample in enumerate(request.samples):
            longest = len(sample) if isinstance(sample, str) else max(map(len, sample))
            yield f"samples[{index}]", longest, "characters in a text", "max_sample_characters"
