"""`onnxkiln optimize` and `onnxkiln rewrite`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from onnxkiln.cli.markdown_file import check_destination, write_markdown
from onnxkiln.cli.signals import exit_on_signals, ignore_signals
from onnxkiln.library import local
from onnxkiln.library.failures import checking_usage
from onnxkiln.library.output_folder import staging_folder, writing_to
from onnxkiln.library.uploads import data_files
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.model_id import beside_link, real_path
from onnxkiln_workers.contract.orders import Failed, RewriteOrder, Rewritten
from onnxkiln_workers.contract.report import Report, RewriteReport
from onnxkiln_workers.contract.validation import validate
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.summary import summarize
from onnxkiln_workers.samples import save


def run_optimize(
    model: str,
    fields: dict[str, Any],
    output: Path,
    markdown: Path | None,
    as_json: bool,
    verbose: bool,
) -> None:
    plan = local.plan(model, output, fields)
    check_destination(markdown, plan.output, plan.sources)
    exit_on_signals()
    outcome = local.carry_out(plan, progress=True, verbose=verbose)
    if outcome.report:
        _print_report(outcome.report, outcome.files, as_json, outcome.gates)
    if markdown:
        content = render(plan.request.model_id, outcome.report, outcome.gates, outcome.error)
        write_markdown(markdown, content)
    if outcome.error:
        raise outcome.error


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
        samples = local.load_samples(samples_file)

    exit_on_signals()
    with staging_folder(target.parent) as staging:
        written = staging / "out"
        written.mkdir()
        order.target = written / target.name
        if samples:
            order.samples = staging / "samples.zip"
            save(samples, order.samples)
        result = local.run_order(order, staging, progress=True, verbose=verbose)
        ignore_signals()  # The rest is renaming and tidying, which must not be cut short.
        if isinstance(result, Failed):
            if result.report:
                _print_report(result.report, None, as_json)
            raise KilnError(result.error.code, result.error.message)
        assert isinstance(result, Rewritten)
        _move_into_place(written, source, target)
    _print_report(result.report, target, as_json)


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


def _move_into_place(written: Path, source: Path, target: Path) -> None:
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
