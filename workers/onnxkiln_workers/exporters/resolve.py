"""Find a request's model, and choose its producer. No model library is loaded."""

from pathlib import Path

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Emit
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.bundle.manifest import Producer
from onnxkiln_workers.exporters.checkpoint.hub import hub_repository
from onnxkiln_workers.exporters.checkpoint.repository import Repository, local_repository
from onnxkiln_workers.exporters.onnx_source.selection import graphs_in, select_graphs


def open_repository(request: OptimizeRequest, emit: Emit) -> Repository:
    if not Path(request.model_id).is_absolute():
        return hub_repository(request.model_id, request.revision, emit)
    if request.revision:
        raise KilnError(
            ErrorCode.REVISION_NOT_FOUND, "A local folder has no revisions. Leave the revision out."
        )
    return local_repository(Path(request.model_id))


def choose_producer(repository: Repository, request: OptimizeRequest) -> Producer:
    """Also refuses whatever the config or the list of files decides."""
    inside = repository.below(request.subfolder)
    if repository.lone_file or request.onnx_file or _has_only_graphs(inside):
        select_graphs(repository, request).stored_bytes()
        return "onnx_source"
    return "optimum"


def _has_only_graphs(repository: Repository) -> bool:
    weights = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    return bool(graphs_in(repository)) and repository.files.isdisjoint(weights)
