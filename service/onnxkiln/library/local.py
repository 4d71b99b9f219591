"""The worker's pipeline, run on this machine."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxkiln.library.failures import checking_usage, missed_gates
from onnxkiln.library.fields import AnyPath, model_text, read_request
from onnxkiln.library.output_folder import (
    check_output,
    move_into_place,
    staging_folder,
    writing_to,
)
from onnxkiln.library.progress import showing_progress
from onnxkiln.library.uploads import samples_path, source_files
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult, verdict_of
from onnxkiln_workers.contract.model_id import (
    beside_link,
    is_graph,
    is_local,
    real_path,
    upload_hash,
)
from onnxkiln_workers.contract.orders import Failed, Optimized, OptimizeOrder, Order, Result
from onnxkiln_workers.contract.progress import Log
from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import load_settings
from onnxkiln_workers.contract.workload_names import check_gate_workload
from onnxkiln_workers.jobs.submit.admission import refuse_second_choice
from onnxkiln_workers.jobs.worker.child import run_in_child
from onnxkiln_workers.reporting.gates import judge
from onnxkiln_workers.samples import Samples, from_request, read_samples, require_labels, save
from onnxkiln_workers.targets import target_for


@dataclass(frozen=True)
class Plan:
    """A run in which no mistake was found."""

    request: OptimizeRequest
    output: Path
    sources: list[Path]
    samples: Samples | None


@dataclass(frozen=True)
class Outcome:
    report: Report | None
    error: KilnError | None
    gates: Sequence[GateResult] = ()
    files: Path | None = None


def plan(model: AnyPath, output: AnyPath, fields: Mapping[str, Any]) -> Plan:
    folder = real_path(os.fspath(output))
    with checking_usage(), writing_to(folder):
        model_id = _locate(model_text(model), folder)
        request, samples_file = read_request(model_id, fields)
        _refuse_fields_of_a_service(request)
        check_gate_workload(request)
        target_for(request)
        if is_local(model_id) and Path(model_id).is_file():
            refuse_second_choice(request)
        sources = source_files(request)
        check_output(folder, request.model_id, sources)
        if request.samples:
            samples: Samples | None = from_request(request.samples, load_settings().sample_limits)
        else:
            samples = load_samples(samples_file, request.text_column)
        require_labels(request.accuracy, samples)
    return Plan(request, folder, sources, samples)


def carry_out(plan: Plan, progress: bool, verbose: bool) -> Outcome:
    """Raises WrongUsage if the Hub would refuse the push. What fails later is in the outcome."""
    if not (repository := plan.request.publish):
        return _build(plan, progress, verbose)
    from onnxkiln_workers.jobs.publish.local import check_push, publish_folder

    # The Hub's client draws its own bars, which a spinner would overwrite.
    with checking_usage(), showing_progress(progress, live=False) as emit:
        check_push(plan.request, emit)
    outcome = _build(plan, progress, verbose)
    with showing_progress(progress, live=False) as emit:
        if outcome.error is None:
            try:
                publish_folder(plan.output, repository, emit)
            except KilnError as error:
                return replace(outcome, error=error)
        elif outcome.files:
            emit(Log(level="warning", message="Not published: a gate was missed."))
    return outcome


def _build(plan: Plan, progress: bool, verbose: bool) -> Outcome:
    request = plan.request
    with staging_folder(plan.output) as staging:
        order = OptimizeOrder(request=request, output=staging / "out", scratch=staging / "work")
        order.scratch.mkdir()
        if plan.samples:
            order.samples = staging / "samples.zip"
            order.sample_file = plan.samples.file
            samples_id = save(plan.samples, order.samples)
            order.request = request.model_copy(update={"samples": samples_id})
        result = run_order(order, staging, progress, verbose)
        if isinstance(result, Failed):
            return Outcome(result.report, KilnError(result.error.code, result.error.message))
        assert isinstance(result, Optimized)
        move_into_place(order.output, plan.output, request.model_id, staging)

    gates = judge(request.gates, result.report)
    error = None if verdict_of(gates) == "passed" else missed_gates(gates)
    return Outcome(result.report, error, gates, plan.output)


def run_order(order: Order, staging: Path, progress: bool, verbose: bool) -> Result:
    with showing_progress(progress) as emit:
        return run_in_child(order, staging, emit, _stop_after_ctrl_c(), show_log=verbose)


def load_samples(file: str | None, text_column: str | None = None) -> Samples | None:
    if file is None:
        return None
    return read_samples(samples_path(file), load_settings().sample_limits, text_column)


def _stop_after_ctrl_c() -> Callable[[], None]:
    """Ctrl-C reaches the main thread alone. If a script dies of it, Python waits for the others."""
    earlier = getattr(sys, "last_value", None)

    def check() -> None:
        uncaught, is_script = getattr(sys, "last_value", None), not hasattr(sys, "ps1")
        if is_script and isinstance(uncaught, KeyboardInterrupt) and uncaught is not earlier:
            raise SystemExit(130)

    return check


def _refuse_fields_of_a_service(request: OptimizeRequest) -> None:
    given = {
        "callback_url": request.callback_url,
        "force": request.force,
        "gates.max_regression": request.gates and request.gates.max_regression is not None,
    }
    for name in filter(given.get, given):
        message = f"{name} needs a service. Leave it out, or use Client.submit."
        raise KilnError(ErrorCode.INVALID_VALUE, message)


def _locate(model: str, output: Path) -> str:
    """A folder or an .onnx file wins over a Hub id of the same name, as in transformers."""
    if upload_hash(model.strip()):
        message = "An upload's id is known only to its service. Use `submit`, or give the file."
        raise KilnError(ErrorCode.INVALID_MODEL_ID, message)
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
