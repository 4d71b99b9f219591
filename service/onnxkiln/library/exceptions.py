"""The public exceptions, into which a `KilnError` turns as it leaves the library."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, disk_full, is_disk_full
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.report import Report


class Error(Exception):
    """Any failure of onnxkiln. `onnxkiln.errors` has a subclass for each `code`.

    `report` and `gates` are what the run had found, if it got that far. `job_id` names the job on
    a service.
    """

    code: str

    def __init__(
        self,
        message: str,
        report: Report | None = None,
        gates: Sequence[GateResult] = (),
        job_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.report, self.gates, self.job_id = message, report, list(gates), job_id


def _class_for(code: str) -> type[Error]:
    about = {"code": code, "__module__": "onnxkiln.errors", "__doc__": f"The code `{code}`."}
    return type(code.title().replace("_", ""), (Error,), about)


BY_CODE = {code: _class_for(code.value) for code in ErrorCode}


def public(
    error: KilnError,
    report: Report | None = None,
    gates: Sequence[GateResult] = (),
    job_id: str | None = None,
) -> Error:
    return BY_CODE[error.code](error.message, report, gates, job_id)


@contextmanager
def public_errors(job_id: str | None = None) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        raise public(error, job_id=job_id) from None
    except OSError as error:
        if is_disk_full(error):
            raise public(disk_full("The"), job_id=job_id) from error
        raise
