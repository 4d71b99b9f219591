"""Hold a new request to this service's settings: its limits, and the paths that it may read."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.model_id import beside_link, is_graph, is_local, real_path
from onnxkiln_workers.contract.model_roots import link_that_leaves, within
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import Settings, variable
from onnxkiln_workers.contract.validation import MAX_MISTAKES, FieldError, InvalidInput
from onnxkiln_workers.targets import target_for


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


def admit(request: OptimizeRequest, roots: Sequence[Path]) -> OptimizeRequest:
    """The request, with a local model under its real path; refused if that leaves the roots."""
    target_for(request)
    if not is_local(request.model_id):
        return request
    real = real_path(request.model_id)
    is_file = is_graph(Path(request.model_id).name) and os.path.isfile(real)  # noqa: PTH113
    model = beside_link(request.model_id) if is_file else real
    folder = model.parent if is_file else real
    # Before saying whether it exists, so that the answer tells nothing about other folders.
    if not (within(real, roots) and within(folder, roots)):
        raise KilnError(
            ErrorCode.PATH_NOT_ALLOWED,
            f"{request.model_id[:200]!r} is not under a folder that this service may read. "
            "Give a Hub id, or add the folder to ONNXKILN_MODEL_ROOTS of the API and the workers.",
        )
    if not os.path.isdir(folder):  # noqa: PTH112  (Path.is_dir raises on a name too long)
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"There is no folder or .onnx file {request.model_id[:200]!r} on the server. "
            "Give the folder that holds the model's config.json, or its graph.",
        )
    if is_file:
        refuse_second_choice(request)
    if link := link_that_leaves(folder, roots):
        raise KilnError(
            ErrorCode.PATH_NOT_ALLOWED,
            f"{str(link)!r} is a link that leads out of ONNXKILN_MODEL_ROOTS. "
            "Replace it with a copy, or add its target's folder to that setting.",
        )
    return request.model_copy(update={"model_id": str(model)})


def refuse_second_choice(request: OptimizeRequest) -> None:
    """For a model that is one file, where these would be ignored."""
    if request.subfolder or request.onnx_file:
        message = "model_id names a graph already. Leave subfolder and onnx_file out."
        raise KilnError(ErrorCode.INVALID_VALUE, message)
