"""`onnxkiln optimize`: the worker's pipeline, run here, into a folder."""

import os
from pathlib import Path
from typing import Any

from onnxkiln.cli.failures import checking_usage
from onnxkiln.cli.output_folder import (
    beside_link,
    check_output,
    ignore_interruptions,
    publish,
    real_path,
    staging_folder,
    writing_to,
)
from onnxkiln.cli.progress import showing_progress
from onnxkiln.cli.results import (
    check_destination,
    missed_gates,
    print_report,
    raise_failure,
    write_markdown,
)
from onnxkiln.cli.uploads import data_files, samples_path
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import verdict_of
from onnxkiln_workers.contract.model_id import is_graph, is_local
from onnxkiln_workers.contract.orders import Failed, Optimized, OptimizeOrder
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import load_settings
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.gates import judge
from onnxkiln_workers.jobs.worker.child import run_in_child
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.samples import Samples, read_samples, save


def run_optimize(
    model: str,
    fields: dict[str, Any],
    output: Path,
    markdown: Path | None,
    as_json: bool,
    verbose: bool,
) -> None:
    output = real_path(output)
    with checking_usage(), writing_to(output):
        model_id = _locate(model, output)
        request = validate(OptimizeRequest, {**fields, "model_id": model_id, "samples": None})
        check_destination(markdown, output)
        check_output(output, request.model_id, _source_files(request.model_id))
        samples = load_samples(fields["samples"])

    with staging_folder(output) as staging:
        order = OptimizeOrder(request=request, output=staging / "out", scratch=staging / "work")
        order.scratch.mkdir()
        if samples:
            order.samples = staging / "samples.zip"
            order.request = request.model_copy(update={"samples": save(samples, order.samples)})
        with showing_progress() as emit:
            result = run_in_child(order, staging, emit, show_log=verbose)
        ignore_interruptions()
        if isinstance(result, Failed):
            if markdown:
                error = KilnError(result.error.code, result.error.message)
                write_markdown(markdown, render(request.model_id, result.report, [], error))
            raise_failure(result, as_json)
        assert isinstance(result, Optimized)
        publish(order.output, output, request.model_id, staging)

    gates = judge(request.gates, result.report)
    failure = None if verdict_of(gates) == "passed" else missed_gates(gates)
    print_report(result.report, output, as_json, gates)
    if markdown:
        write_markdown(markdown, render(request.model_id, result.report, gates, failure))
    if failure:
        raise failure


def load_samples(file: str | None) -> Samples | None:
    return None if file is None else read_samples(samples_path(file), load_settings().sample_limits)


def _locate(model: str, output: Path) -> str:
    """A folder or an .onnx file wins over a Hub id of the same name, as in transformers."""
    looks_like_path = model.strip().startswith(("/", "./", "../", "~"))
    for text in (model, model.strip()):
        folder = real_path(text)
        # `optimize gpt2 -o gpt2` means the Hub's model also when that folder has been made.
        if text and os.path.isdir(folder) and (looks_like_path or folder != output):  # noqa: PTH112
            return str(folder)
    if os.path.isfile(folder):  # noqa: PTH113
        if is_graph(model.strip()):
            return str(beside_link(model.strip()))
        if looks_like_path or folder.suffix in (".safetensors", ".bin", ".json"):
            advice = "Give the folder that holds config.json, or an .onnx file."
            raise KilnError(ErrorCode.INVALID_MODEL_ID, f"{model!r} is a file. {advice}")
    # `export/model.onnx` has the form of a Hub id too, and is likelier a slip if `export` is here.
    elif looks_like_path or (folder.suffix == ".onnx" and os.path.isdir(folder.parent)):  # noqa: PTH112
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"There is no file or folder {model!r}. Give the folder that holds the model's "
            "config.json, an .onnx file, or a Hub id.",
        )
    return model


def _source_files(model_id: str) -> list[Path]:
    source = Path(model_id)
    if not is_local(model_id):
        return []
    return [
        source,
        *(data_files(source) if os.access(source, os.R_OK) and source.is_file() else ()),
    ]
