"""Choose a model's producer, or refuse the model. No model library is loaded."""

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import Exporter, OptimizeRequest
from onnxkiln_workers.contract.settings import load_pipeline_settings
from onnxkiln_workers.exporters.bundle.manifest import Producer
from onnxkiln_workers.exporters.checkpoint.companions import fetch_all
from onnxkiln_workers.exporters.checkpoint.inspection import (
    Inspection,
    has_weights,
    inspect_checkpoint,
)
from onnxkiln_workers.exporters.checkpoint.repository import Repository
from onnxkiln_workers.exporters.onnx_source.selection import graphs_in, select_graphs
from onnxkiln_workers.pipeline.runtime.machine import memory_limit

# A job's peak memory, in copies of the fp32 weights. Only what surely cannot fit is refused.
_LEAST_COPIES, _MOST_COPIES = 2, 3
_LIBRARY_BYTES = 1.5e9
_NOT_FOR_OPTIMUM = (
    ErrorCode.UNSUPPORTED_ARCHITECTURE,
    ErrorCode.UNSUPPORTED_TASK,
    ErrorCode.NEEDS_REMOTE_CODE,
    ErrorCode.UNTRANSLATABLE_SETTING,
)
_OPTIMUMS_FAULTS = (ErrorCode.EXPORT_FAILED, ErrorCode.PARITY_FAILED, ErrorCode.NEEDS_REMOTE_CODE)
# transformers 4 may say this of sound files that transformers 5 saved.
_UNREADABLE = (ErrorCode.CORRUPT_WEIGHTS, ErrorCode.INVALID_MODEL_FILE)
_NOT_EXPORTABLE = (
    ErrorCode.UNSUPPORTED_ARCHITECTURE,
    ErrorCode.NEEDS_REMOTE_CODE,
    ErrorCode.NEEDS_TRANSFORMERS_5,
    ErrorCode.UNTRANSLATABLE_SETTING,
    ErrorCode.NO_WEIGHTS,
)


def choose_producer(repository: Repository, request: OptimizeRequest) -> Producer:
    """Also refuses whatever the config or the list of files decides."""
    inside = repository.below(request.subfolder)
    if inside.prefix and not inside.files:
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"{repository.name} has no files in {inside.prefix[:200]!r}. Check --subfolder "
            "(subfolder in a request).",
        )
    if (repository.lone_file or "").endswith(("config.json", ".safetensors")):
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"{repository.name} is one file of a checkpoint. Name the folder that holds it.",
        )
    if repository.lone_file or request.onnx_file or (graphs_in(inside) and not has_weights(inside)):
        if request.outputs or request.exporter:
            flag = "--outputs (outputs" if request.outputs else "--exporter (exporter"
            raise KilnError(
                ErrorCode.INVALID_VALUE,
                f"{inside.place} is ONNX already, and is not exported. Leave out {flag} in a "
                "request), or name the checkpoint that it was made from.",
            )
        _check_memory(inside.place, select_graphs(repository, request).stored_bytes())
        return "onnx_source"
    try:
        exporter, found = _inspect(inside, request)
        _check_memory(inside.place, found.fp32_bytes)
    except KilnError as error:
        if error.code in _NOT_EXPORTABLE and (graphs := graphs_in(inside)):
            hint = f"Or take one of its ONNX graphs, with --onnx-file {graphs[0]}."
            raise KilnError(error.code, f"{error.message} {hint}") from error
        raise
    if exporter == "traced":
        fetch_all(repository, inside, found, request.trust_remote_code)
    return exporter


def is_optimums_fault(repository: Repository, request: OptimizeRequest, failure: KilnError) -> bool:
    """Whether the trace may do better, after Optimum's producer has begun and failed."""
    inside = repository.below(request.subfolder)
    if failure.code in _UNREADABLE and "config.json" in inside.files:
        return str(inside.read_json("config.json").get("transformers_version")).startswith("5.")
    return failure.code in _OPTIMUMS_FAULTS


def without_trust(repository: Repository, request: OptimizeRequest) -> OptimizeRequest:
    """For a commit that a service's operator has not listed. Raises if it needs its own code."""
    if not request.trust_remote_code:
        return request
    request = request.model_copy(update={"trust_remote_code": False})
    try:
        choose_producer(repository, request)
    except KilnError as error:
        if error.code != ErrorCode.NEEDS_REMOTE_CODE:
            raise
        way_out = f"Ask its operator to add {repository.commit}"
        raise KilnError(
            error.code,
            f"{repository.name} needs its own code, and this service runs that only for the Hub "
            "commits in ONNXKILN_TRUSTED_CODE. "
            f"{way_out if repository.commit else 'Put the model on the Hub'}, or run "
            "`onnxkiln optimize --trust-remote-code` on your own machine.",
        ) from error
    return request


def _inspect(inside: Repository, request: OptimizeRequest) -> tuple[Exporter, Inspection]:
    """Optimum takes what it can, unless the request says otherwise."""
    if named := request.exporter or ("traced" if request.outputs else None):
        return named, inspect_checkpoint(inside, request, named)
    try:
        return "optimum", inspect_checkpoint(inside, request, "optimum")
    except KilnError as error:
        if error.code not in _NOT_FOR_OPTIMUM:
            raise
        refusal = error
    try:
        return "traced", inspect_checkpoint(inside, request, "traced")
    except KilnError as error:
        # Optimum knows this architecture, so its tasks are the ones to offer.
        unfit = (ErrorCode.UNSUPPORTED_TASK, *_NOT_EXPORTABLE)
        raise refusal if refusal.code == unfit[0] and error.code in unfit else error from None


def _check_memory(name: str, weights: int) -> None:
    machine = memory_limit()
    limit = min(machine, load_pipeline_settings().job_memory_bytes or machine)
    if _LEAST_COPIES * weights > limit:
        holder, way_out = "this machine has", "use a machine with more memory"
        if limit < machine:
            holder, way_out = "a job may use", "raise ONNXKILN_JOB_MEMORY_BYTES"
        raise KilnError(
            ErrorCode.MODEL_TOO_LARGE,
            f"The weights of {name} take about {weights / 1e6:,.0f} MB once loaded. Its job needs "
            f"between {_LEAST_COPIES * weights / 1e6:,.0f} and "
            f"{(_MOST_COPIES * weights + _LIBRARY_BYTES) / 1e6:,.0f} MB of memory, and {holder} "
            f"{limit / 1e6:,.0f} MB. Choose a smaller model, or {way_out}.",
        )
