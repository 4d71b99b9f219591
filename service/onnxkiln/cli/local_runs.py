"""`onnxkiln optimize` and `onnxkiln rewrite`: the worker's pipeline, run on this machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import typer

from onnxkiln.cli.failures import checking_usage, missed_gates
from onnxkiln.cli.output_folder import (
    check_destination,
    check_output,
    ignore_interruptions,
    publish,
    staging_folder,
    write_markdown,
    writing_to,
)
from onnxkiln.cli.progress import showing_progress
from onnxkiln.cli.uploads import data_files, samples_path, source_files
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult, verdict_of
from onnxkiln_workers.contract.model_id import (
    beside_link,
    is_graph,
    is_local,
    real_path,
    upload_hash,
)
from onnxkiln_workers.contract.orders import (
    Failed,
    Optimized,
    OptimizeOrder,
    Order,
    Result,
    RewriteOrder,
    Rewritten,
)
from onnxkiln_workers.contract.report import Report, RewriteReport
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.settings import load_settings
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.submit.admission import refuse_second_choice
from onnxkiln_workers.jobs.worker.child import run_in_child
from onnxkiln_workers.reporting.gates import judge
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.summary import summarize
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
        if is_local(model_id) and Path(model_id).is_file():
            refuse_second_choice(request)
        sources = source_files(request)
        check_destination(markdown, output, sources)
        check_output(output, request.model_id, sources)
        samples = _load_samples(fields["samples"])

    with staging_folder(output) as staging:
        order = OptimizeOrder(request=request, output=staging / "out", scratch=staging / "work")
        order.scratch.mkdir()
        if samples:
            order.samples = staging / "samples.zip"
            order.request = request.model_copy(update={"samples": save(samples, order.samples)})
        result = _run(order, staging, verbose)
        if isinstance(result, Failed):
            if markdown:
                error = KilnError(result.error.code, result.error.message)
                write_markdown(markdown, render(request.model_id, result.report, [], error))
            _raise_failure(result, as_json)
        assert isinstance(result, Optimized)
        publish(order.output, output, request.model_id, staging)

    gates = judge(request.gates, result.report)
    failure = None if verdict_of(gates) == "passed" else missed_gates(gates)
    _print_report(result.report, output, as_json, gates)
    if markdown:
        write_markdown(markdown, render(request.model_id, result.report, gates, failure))
    if failure:
        raise failure


def run_rewrite(
    source: Path,
    target: Path,
    fields: dict[str, Any],
    samples_file: str | None,
    as_json: bool,
    verbose: bool,
) -> None:
    source, target = beside_link(source), beside_link(target)
    with checking_usage(), writing_to(target):
        order = validate(RewriteOrder, {"source": source, "target": target, **fields})
        _check_files(source, target)
        samples = _load_samples(samples_file)

    with staging_folder(target.parent) as staging:
        written = staging / "out"
        written.mkdir()
        order.target = written / target.name
        if samples:
            order.samples = staging / "samples.zip"
            save(samples, order.samples)
        result = _run(order, staging, verbose)
        if isinstance(result, Failed):
            _raise_failure(result, as_json)
        assert isinstance(result, Rewritten)
        _publish(written, source, target)
    _print_report(result.report, target, as_json)


def _run(order: Order, staging: Path, verbose: bool) -> Result:
    with showing_progress() as emit:
        result = run_in_child(order, staging, emit, show_log=verbose)
    ignore_interruptions()
    return result


def _load_samples(file: str | None) -> Samples | None:
    return None if file is None else read_samples(samples_path(file), load_settings().sample_limits)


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


def _check_files(source: Path, target: Path) -> None:
    if not (os.path.isfile(source) and os.access(source, os.R_OK)):  # noqa: PTH113
        raise KilnError(
            ErrorCode.NOT_ONNX, f"{source} is not a file that can be read. Give an .onnx file."
        )
    if not target.exists():
        return
    if target.is_dir():
        raise _in_the_way(target, "is a folder")
    if target.samefile(source) or real_path(target) in data_files(source):
        raise _in_the_way(target, "is the input or its data, which are never changed")
    if target.suffix != ".onnx":
        raise _in_the_way(target, "exists, and only an .onnx file is replaced")


def _publish(written: Path, source: Path, target: Path) -> None:
    new_data = [file for file in written.iterdir() if file.name != target.name]
    for place in (target.with_name(file.name) for file in new_data):
        # Existing external data may go only with the graph that it belongs to.
        if place.exists() and real_path(place) not in data_files(target) - data_files(source):
            raise _in_the_way(place, "belongs to another model, and the new weights need its name")
    target.parent.mkdir(parents=True, exist_ok=True)
    for file in (*new_data, written / target.name):
        file.replace(target.with_name(file.name))


def _in_the_way(path: Path, why: str) -> KilnError:
    return KilnError(ErrorCode.OUTPUT_NOT_EMPTY, f"{path} {why}. Give -o the name of a new file.")


def _print_report(
    report: Report | RewriteReport,
    output: Path | None,
    as_json: bool,
    gates: Sequence[GateResult] = (),
) -> None:
    typer.echo(summarize(report, output, gates), err=as_json)
    if as_json:
        typer.echo(report.model_dump_json(indent=2).encode())  # UTF-8, whatever the locale.


def _raise_failure(result: Failed, as_json: bool) -> NoReturn:
    if result.report is not None:
        _print_report(result.report, None, as_json)
    raise KilnError(result.error.code, result.error.message)
