"""`onnxkiln optimize`: the worker's pipeline, run here, into a folder."""

import os
from pathlib import Path
from typing import Any

from onnxkiln.cli.failures import checking_usage
from onnxkiln.cli.output_folder import (
    ignore_interruptions,
    publish,
    real_path,
    replaceable_entries,
    staging_folder,
    sweep_staging,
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
from onnxkiln.cli.uploads import samples_path
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import verdict_of
from onnxkiln_workers.contract.orders import Failed, Optimized, OptimizeOrder
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import load_settings
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.gates import judge
from onnxkiln_workers.jobs.worker.child import run_in_child
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.samples import read_samples, save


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
        sweep_staging(output)
        replaceable_entries(output, request.model_id)
        samples = None
        if fields["samples"] is not None:
            samples = read_samples(samples_path(fields["samples"]), load_settings().sample_limits)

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


def _locate(model: str, output: Path) -> str:
    """A folder wins over a Hub id of the same name, as it does in transformers."""
    looks_like_path = model.strip().startswith(("/", "./", "../", "~"))
    for text in (model, model.strip()):
        folder = real_path(text)
        # `optimize gpt2 -o gpt2` means the Hub's model also when that folder has been made.
        if text and os.path.isdir(folder) and (looks_like_path or folder != output):  # noqa: PTH112
            return str(folder)
    if os.path.isfile(folder):  # noqa: PTH113
        advice = "Give the folder that holds config.json; for an ONNX file, use `onnxkiln rewrite`."
        if looks_like_path or folder.suffix in (".onnx", ".safetensors", ".bin", ".json"):
            raise KilnError(ErrorCode.INVALID_MODEL_ID, f"{model!r} is a file. {advice}")
    elif looks_like_path:
        raise KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"There is no folder {model!r}. Give the folder that holds the model's config.json, "
            "or a Hub id.",
        )
    return model
