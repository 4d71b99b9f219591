"""`onnxkiln rewrite`: the graph passes on one file."""

import os
from pathlib import Path
from typing import Any

from onnxkiln.cli.failures import checking_usage
from onnxkiln.cli.optimize import load_samples
from onnxkiln.cli.output_folder import (
    beside_link,
    ignore_interruptions,
    real_path,
    staging_folder,
    writing_to,
)
from onnxkiln.cli.progress import showing_progress
from onnxkiln.cli.results import print_report, raise_failure
from onnxkiln.cli.uploads import data_files
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.orders import Failed, RewriteOrder
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.jobs.worker.child import run_in_child
from onnxkiln_workers.samples import save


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
        samples = load_samples(samples_file)

    with staging_folder(target.parent) as staging:
        written = staging / "out"
        written.mkdir()
        order.target = written / target.name
        if samples:
            order.samples = staging / "samples.zip"
            save(samples, order.samples)
        with showing_progress() as emit:
            result = run_in_child(order, staging, emit, show_log=verbose)
        ignore_interruptions()
        if isinstance(result, Failed):
            raise_failure(result, as_json)
        _publish(written, source, target)
    print_report(result.report, target, as_json)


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
