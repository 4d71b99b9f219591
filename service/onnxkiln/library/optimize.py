"""`onnxkiln.optimize`."""

from typing import Unpack

from onnxkiln.library.exceptions import public, public_errors
from onnxkiln.library.failures import require_posix
from onnxkiln.library.fields import AnyPath, Fields, spelled_out
from onnxkiln_workers.contract.report import Report


@spelled_out(Fields)
def optimize(
    model_id: AnyPath,
    output: AnyPath,
    *,
    progress: bool = True,
    verbose: bool = False,
    **fields: Unpack[Fields],
) -> Report:
    """Export, optimize, check and benchmark a model on this machine, and return the report.

    The work runs in a child process. A failure raises a subclass of `onnxkiln.Error`.

    model_id: A Hub id or URL, a folder, or an .onnx file.
    output: The artifact's folder: new, empty, or with an earlier artifact of the model.
    progress: Show each stage, on standard error or in the notebook.
    verbose: Also show what the libraries print.
    """
    with public_errors():
        require_posix("onnxkiln.optimize")
        from onnxkiln.library import local  # It needs more than the client's libraries.

        outcome = local.carry_out(local.plan(model_id, output, fields), progress, verbose)
    if outcome.error:
        raise public(outcome.error, outcome.report, outcome.gates)
    assert outcome.report is not None
    return outcome.report
