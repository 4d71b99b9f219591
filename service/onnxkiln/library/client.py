"""`onnxkiln.Client`, and its handle on a job."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, Unpack

from onnxkiln.library import remote
from onnxkiln.library.connection import Connection, RemoteJob
from onnxkiln.library.exceptions import public, public_errors
from onnxkiln.library.fields import AnyPath, ServiceFields, spelled_out
from onnxkiln.library.output_folder import check_output, staging_folder
from onnxkiln.library.progress import showing_progress
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.job import Publication
from onnxkiln_workers.contract.model_id import real_path
from onnxkiln_workers.contract.report import Report


class Client:
    """Starts jobs on a service. It keeps no connection open, and threads may share it.

    url: The service's root. Default: ONNXKILN_URL.
    api_key: Default: ONNXKILN_API_KEY.
    reconnect_seconds: How long the service may be away, or its queue full, at a stretch.
    progress: Show uploads, stages and downloads, on standard error or in the notebook.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        reconnect_seconds: float = 300,
        progress: bool = True,
    ) -> None:
        url = os.environ.get("ONNXKILN_URL") if url is None else url
        with public_errors():
            if not url:
                message = "Give Client the service's URL, or set ONNXKILN_URL."
                raise KilnError(ErrorCode.INVALID_VALUE, message)
            self._service = remote.service_at(str(url), api_key, reconnect_seconds)
        self._progress, self._reached = progress, False

    def __repr__(self) -> str:
        return f"Client({self._service.url!r})"

    @spelled_out(ServiceFields)
    def submit(self, model_id: AnyPath, **fields: Unpack[ServiceFields]) -> "Job":
        """Start a job, and return at once.

        model_id: A Hub id or URL, a path on the server, an upload's id, or an ONNX file or
            folder here, which is uploaded.
        """
        with public_errors():
            submission = remote.plan(model_id, fields)
        with self._connect() as connection:
            known_as = remote.upload_model(connection, submission)
            state = remote.send(connection, self._service, submission, known_as)
        return Job(self, state, list(submission.files.values()))

    def job(self, job_id: str) -> "Job":
        """A job that was started earlier, by anyone."""
        with self._connect(quietly=True) as connection:
            if not re.fullmatch(r"[\w-]+", job_id):
                message = f"{job_id[:80]!r} is not the id of a job. Give a job's `id`."
                raise KilnError(ErrorCode.JOB_NOT_FOUND, message)
            return Job(self, connection.job(job_id))

    @contextmanager
    def _connect(self, job_id: str | None = None, quietly: bool = False) -> Iterator[Connection]:
        with (
            public_errors(job_id),
            showing_progress(self._progress, live=not quietly) as emit,
            self._service.connect(emit, self._reached) as connection,
        ):
            yield connection
        self._reached |= connection.reached


class Job:
    """A job on a service, as last seen. `Client.submit` and `Client.job` return one."""

    def __init__(self, client: Client, state: RemoteJob, sources: Sequence[Path] = ()) -> None:
        self._client, self._state, self._sources = client, state, sources
        self._report: bytes | None = None
        self._last_event = 0

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.status}>"

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def url(self) -> str:
        """Its page in the dashboard."""
        return self._client._service.page(self.id)

    @property
    def status(self) -> str:
        """`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
        return self._state.status

    @property
    def verdict(self) -> str | None:
        """`passed`, or `failed` if a gate was missed. None unless the job succeeded."""
        return self._state.verdict

    @property
    def gates(self) -> list[GateResult]:
        """What became of each gate, once the job succeeded."""
        return self._state.gates

    @property
    def publication(self) -> Publication | None:
        """The push to the Hub, with its `status`, `commit` and `url`. None without `publish`."""
        return self._state.publication

    @property
    def report(self) -> Report:
        """Raises JobNotFinished before the job's end, and NoReport if it ended without one."""
        with public_errors(self.id):
            if report := remote.readable(self._report_text()):
                return report
            message = "The report is of a newer onnxkiln. Upgrade to read it."
            raise KilnError(ErrorCode.NO_REPORT, message)

    def refresh(self) -> Self:
        """Ask the service how the job stands."""
        with self._client._connect(self.id, quietly=True) as connection:
            self._state = connection.job(self.id)
        return self

    def wait(self, timeout: float | None = None) -> Self:
        """Follow the job and its push. Raises if either failed, on a cancel, or for a missed gate.

        After `timeout` seconds it raises TimeoutError. Neither that nor Ctrl-C cancels the job.
        """
        with self._client._connect(self.id) as connection:
            if timeout is not None:
                remote.check_seconds(timeout, "timeout")
                connection.deadline = time.monotonic() + timeout
            self._follow(connection)
            self._state = remote.await_push(connection, self._state)
        self._raise(remote.failure(self._state))
        return self

    def download(self, output: AnyPath) -> Path:
        """Wait for the artifact, check its files' hashes, and return the folder that has them.

        `output` is new, empty, or holds an earlier artifact of the model. A missed gate does not
        stop the download: `wait` raises for that.
        """
        folder = real_path(os.fspath(output))
        with self._client._connect(self.id) as connection:
            check_output(folder, self._state.request["model_id"], self._sources)
            with staging_folder(folder) as staging:
                if self._state.finished_at is None:
                    self._follow(connection)
                self._raise(remote.run_failure(self._state))
                remote.download(connection, self._state, self._report_text(), folder, staging)
        return folder

    def cancel(self) -> Self:
        """Raises JobFinished if it is too late. Cancelling twice is harmless."""
        with self._client._connect(self.id, quietly=True) as connection:
            self._state = connection.cancel(self.id)
        return self

    def _follow(self, connection: Connection) -> None:
        """A second wait goes on where the first one ended."""
        connection.last_event = self._last_event
        try:
            self._state = connection.wait(self.id)
        finally:
            self._last_event = connection.last_event

    def _report_text(self) -> bytes:
        if self._report is None:
            with self._client._connect(self.id, quietly=True) as connection:
                self._report = connection.report(self.id)
        return self._report

    def _raise(self, error: KilnError | None) -> None:
        if error:
            report = (
                remote.readable(self._report_text()) if self._state.links.get("report") else None
            )
            raise public(error, report, self.gates, self.id)
