"""What a finished run prints on standard output."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import typer

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.orders import Failed
from onnxkiln_workers.contract.report import Report, RewriteReport
from onnxkiln_workers.reporting.summary import summarize


def print_report(
    report: Report | RewriteReport,
    output: Path | None,
    as_json: bool,
    gates: Sequence[GateResult] = (),
) -> None:
    typer.echo(summarize(report, output, gates), err=as_json)
    if as_json:
        typer.echo(report.model_dump_json(indent=2).encode())  # UTF-8, whatever the locale.


def raise_failure(result: Failed, as_json: bool) -> NoReturn:
    if result.report is not None:
        print_report(result.report, None, as_json)
    raise KilnError(result.error.code, result.error.message)


def missed_gates(gates: Sequence[GateResult]) -> KilnError:
    missed = (f"{gate.gate}: {gate.message}" for gate in gates if gate.verdict == "failed")
    return KilnError(ErrorCode.GATE_FAILED, " ".join(["The artifact missed a gate.", *missed]))
