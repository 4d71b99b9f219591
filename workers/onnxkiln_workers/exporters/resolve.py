"""Choose a model's producer, or refuse the model. No model library is loaded."""

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import load_pipeline_settings
from onnxkiln_workers.exporters.bundle.manifest import Producer
from onnxkiln_workers.exporters.checkpoint.inspection import has_weights, inspect_checkpoint
from onnxkiln_workers.exporters.checkpoint.repository import Repository
from onnxkiln_workers.exporters.onnx_source.selection import graphs_in, select_graphs
from onnxkiln_workers.pipeline.runtime.machine import memory_limit

# A job's peak memory, in copies of the fp32 weights. Only what surely cannot fit is refused.
_LEAST_COPIES, _MOST_COPIES = 2, 3
_LIBRARY_BYTES = 1.5e9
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
        _check_memory(inside.place, select_graphs(repository, request).stored_bytes())
        return "onnx_source"
    try:
        _check_memory(inside.place, inspect_checkpoint(inside, request).fp32_bytes)
    except KilnError as error:
        if error.code in _NOT_EXPORTABLE and (graphs := graphs_in(inside)):
            hint = f"Or take one of its ONNX graphs, with --onnx-file {graphs[0]}."
            raise KilnError(error.code, f"{error.message} {hint}") from error
        raise
    return "optimum"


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
