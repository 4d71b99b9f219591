"""The REST API as a client uses it. Every call can be repeated, and is, while the service is away.

The service may be of a newer release, so fields and names that this one does not know pass.
"""

import json
import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

import httpx
import tenacity
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from onnxkiln.library.failures import WrongUsage
from onnxkiln.library.tolerance import Model, parse, tolerant
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.job import Publication
from onnxkiln_workers.contract.progress import Download, Emit, Log, Progress
from onnxkiln_workers.contract.samples import SampleFile
from onnxkiln_workers.reporting.captions import plural, size
from onnxkiln_workers.reporting.sample_files import how_read

# The event stream has a ping every 15 s, so a longer silence means a dead connection.
_SILENCE_SECONDS = 60
_CONNECT_SECONDS = 10
_TIMEOUT = httpx.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS)
# However near a deadline is, the stream gets the first to answer in, and the job the second.
_SHORTEST_SILENCE_SECONDS = 0.1
_LAST_LOOK_SECONDS = 2
# The service answers an upload when it has hashed and stored it, which may be gigabytes.
_STORING_TIMEOUT = httpx.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS, read=1800)
_PAUSE_SECONDS = 1
# Until the service has been reached once, a wrong URL is likelier than a restart.
_FIRST_CONTACT_SECONDS = 5
_AWAY = (408, 502, 503, 504)
_WAIT_LONGER = "To wait longer, raise --reconnect-seconds (reconnect_seconds in Python)."
_RATE_LIMITED = "A proxy before the service asks for fewer requests (HTTP 429)."
_WORKER_LOST = (
    "The job's worker has fallen silent, so nothing is working on it. Waiting for another worker "
    "to take it over; if the service has none, start `onnxkiln worker`."
)
_TOO_LARGE_FOR_PROXY = (
    "A proxy before the service refuses a request of this size (HTTP 413). "
    "Send less, or raise its limit."
)

T = TypeVar("T")


_PROGRESS: TypeAdapter[Progress] = TypeAdapter(tolerant(get_args(Progress)[0]))


class RemoteError(BaseModel):
    code: str
    message: str

    def as_error(self, kind: type[KilnError] = KilnError) -> KilnError:
        with suppress(ValueError):
            return kind(ErrorCode(self.code), self.message)
        return kind(ErrorCode.INTERNAL, f"{self.message} (The service's code is {self.code}.)")


class RemoteJob(BaseModel):
    id: str = Field(pattern=r"^[\w-]+$")
    status: str
    verdict: str | None = None
    gates: list[GateResult] = []
    error: RemoteError | None = None
    queue_position: int | None = None
    worker_lost_at: str | None = None
    reused_from: str | None = None
    finished_at: str | None = None
    publication: Publication | None = None
    request: dict[str, Any] = {}
    links: dict[str, Any]
    # All of it, as the service wrote it.
    text: str = ""


class _Upload(BaseModel):
    id: str
    kind: str
    count: int
    sample_file: SampleFile | None = None


class _Away(Exception):
    """The service cannot answer now."""


class _Busy(_Away):
    """It answers, and asks for the call to be made later."""

    def __init__(self, error: KilnError, seconds: float) -> None:
        self.error, self.seconds = error, seconds


@dataclass
class Connection:
    """For one thread."""

    http: httpx.Client
    reconnect_seconds: float
    emit: Emit
    reached: bool = False
    # On the monotonic clock. Past it, waiting raises TimeoutError.
    deadline: float = math.inf
    last_event: int = 0
    _away_since: float | None = None
    _worker_lost_at: str | None = None

    def upload(self, name: str, content: bytes, text_column: str | None = None) -> str:
        """Returns the id of the samples, which is the same however often they are sent."""
        fields = {"text_column": text_column} if text_column else None
        upload = self._upload("/samples", files={"files": (name, content)}, data=fields)
        self.emit(Log(message=f"Uploaded {upload.count:,} samples ({upload.kind}): {upload.id}"))
        if how := how_read(upload.sample_file):
            self.emit(Log(message=how))
        return upload.id

    def upload_model(self, files: Mapping[str, Path]) -> str:
        """Streams them from the disk, and returns the model's id."""
        total = size(sum(file.stat().st_size for file in files.values()))
        self.emit(Log(message=f"Uploading {plural(len(files), 'file')} ({total})"))
        with ExitStack() as stack:
            opened = {name: stack.enter_context(file.open("rb")) for name, file in files.items()}
            parts = [("files", part) for part in opened.items()]
            upload = self._upload("/models", files=parts, timeout=_STORING_TIMEOUT)
        self.emit(Log(message=f"Uploaded the model: {upload.id}"))
        return upload.id

    def _upload(self, path: str, **options: Any) -> _Upload:
        body = self._persist(lambda: self._read("POST", path, **options))
        return self._parse(_Upload, body, "an upload")

    def submit(self, body: dict[str, Any]) -> RemoteJob:
        headers = {"Idempotency-Key": uuid.uuid4().hex}  # The answer may get lost, not the job.
        return self._persist(lambda: self._job("POST", "/optimize", json=body, headers=headers))

    def wait(self, job_id: str) -> RemoteJob:
        """Show the job's events after `last_event`, and return the job when it has ended."""

        def follow() -> RemoteJob:
            headers = {"Last-Event-ID": str(self.last_event)}
            # A read that begins before the last stretch ends before the deadline.
            silence = min(
                _SILENCE_SECONDS, max(self._until_deadline / 2, _SHORTEST_SILENCE_SECONDS)
            )
            options = {"headers": headers, "timeout": _timeout(silence)}
            # Only the job itself decides, so a proxy that breaks streams costs just the progress.
            with (
                suppress(httpx.TransportError, _Away),
                self._open("GET", f"/jobs/{job_id}/events", **options) as response,
            ):
                lines = takewhile(lambda _: self._until_deadline > silence, response.iter_lines())
                for event in _events(lines):
                    if event is None:  # A lost worker sends no event; only the job tells of it.
                        self._look_at(job_id)
                        continue
                    self.last_event = event.get("id", self.last_event)
                    with suppress(ValidationError):  # A status, or a kind that is new.
                        self.emit(_PROGRESS.validate_python(event))
            return self._look_at(job_id)

        while (job := self._persist(follow)).finished_at is None:
            self.pause(f"Job {job_id} is still {job.status}.")
        return job

    def _look_at(self, job_id: str) -> RemoteJob:
        job = self._read_job(job_id)
        if job.worker_lost_at not in (None, self._worker_lost_at):
            self.emit(Log(level="warning", message=_WORKER_LOST))
        self._worker_lost_at = job.worker_lost_at
        return job

    def pause(self, state: str) -> None:
        """Between two looks at a job."""
        if self._until_deadline <= 0:
            raise TimeoutError(f"{state} It goes on; wait again, or cancel it.")
        time.sleep(min(_PAUSE_SECONDS, max(self._until_deadline, 0)))

    def job(self, job_id: str) -> RemoteJob:
        return self._persist(lambda: self._read_job(job_id))

    def cancel(self, job_id: str) -> RemoteJob:
        return self._persist(lambda: self._job("POST", f"/jobs/{job_id}/cancel"))

    def report(self, job_id: str) -> bytes:
        return self._persist(lambda: self._read("GET", f"/jobs/{job_id}/report"))

    def download(self, job_id: str, file: Path) -> None:
        def resume() -> None:
            have = file.stat().st_size
            headers = {"Accept-Encoding": "identity"} | (
                {"Range": f"bytes={have}-"} if have else {}
            )
            with self._open("GET", f"/jobs/{job_id}/artifact", headers=headers) as response:
                done = have if response.status_code == 206 else 0
                length = response.headers.get("content-length")
                total = done + int(length) if length else None
                with file.open("ab" if done else "wb") as target:
                    for chunk in response.iter_bytes():
                        done += target.write(chunk)
                        self.emit(Download(file="the artifact", done_bytes=done, total_bytes=total))

        file.touch()
        self._persist(resume)

    def _persist(self, call: Callable[[], T]) -> T:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((httpx.TransportError, _Away)),
            after=self._note_outage,
            stop=lambda _: self._seconds_left() <= 0,
            wait=self._retry_seconds,
            sleep=time.sleep,
            retry_error_callback=self._give_up,
        )(call)

    def _note_outage(self, state: tenacity.RetryCallState) -> None:
        """An outage lasts until any answer is good, so a long download may be cut many times."""
        error = _failure(state)
        self.reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        if self._away_since is None:
            self._away_since = time.monotonic()
            cause = error.error if isinstance(error, _Busy) else "The service does not answer."
            self.emit(Log(level="warning", message=f"{cause} Trying again for {self._limit:g} s."))

    @property
    def _limit(self) -> float:
        limit = self.reconnect_seconds
        return limit if self.reached else min(limit, _FIRST_CONTACT_SECONDS)

    def _seconds_left(self) -> float:
        assert self._away_since is not None
        return min(self._limit - (time.monotonic() - self._away_since), self._until_deadline)

    @property
    def _until_deadline(self) -> float:
        return self.deadline - time.monotonic()

    def _retry_seconds(self, state: tenacity.RetryCallState) -> float:
        if isinstance(busy := _failure(state), _Busy):
            return max(0, min(self._seconds_left(), max(busy.seconds, _PAUSE_SECONDS)))
        return _PAUSE_SECONDS

    def _give_up(self, state: tenacity.RetryCallState) -> NoReturn:
        if self._until_deadline <= 0:
            raise TimeoutError(f"{self.http.base_url} did not answer in time.")
        if isinstance(error := _failure(state), _Busy):
            raise KilnError(error.error.code, f"{error.error.message} {_WAIT_LONGER}")
        advice = _WAIT_LONGER if self.reached else "Check the URL."
        cause = str(error) or type(error).__name__
        raise KilnError(
            ErrorCode.SERVICE_UNREACHABLE,
            f"{self.http.base_url} does not answer ({cause}). {advice}",
        )

    def _read_job(self, job_id: str) -> RemoteJob:
        seconds = min(_SILENCE_SECONDS, max(self._until_deadline, _LAST_LOOK_SECONDS))
        return self._job("GET", f"/jobs/{job_id}", timeout=_timeout(seconds))

    def _job(self, method: str, path: str, **options: Any) -> RemoteJob:
        body = self._read(method, path, **options)
        return self._parse(RemoteJob, body, "a job").model_copy(update={"text": body.decode()})

    def _parse(self, kind: type[Model], body: bytes, noun: str) -> Model:
        try:
            return parse(kind, body)
        except ValidationError:
            raise self._foreign(f"with something that is not {noun}") from None

    def _read(self, method: str, path: str, **options: Any) -> bytes:
        with self._open(method, path, **options) as response:
            return response.read()

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        with self.http.stream(method, path, **options) as response:
            if not response.is_success:
                raise self._refusal(response, submitting=method == "POST")
            self.reached, self._away_since = True, None
            yield response

    def _refusal(self, response: httpx.Response, submitting: bool) -> Exception:
        status = response.status_code
        try:
            problem = json.loads(response.read())
            error = RemoteError(code=problem["code"], message=problem["detail"])
        except (ValueError, KeyError, TypeError):
            if status == 429:
                return _Busy(
                    KilnError(ErrorCode.UNAVAILABLE, _RATE_LIMITED), _retry_after(response)
                )
            if status == 413:
                return WrongUsage(ErrorCode.REQUEST_TOO_LARGE, _TOO_LARGE_FOR_PROXY)
            # While the service is down, a proxy may answer anything, 404 included.
            if status in _AWAY or (self.reached and not submitting):
                return _Away(f"HTTP {status}")
            elsewhere = response.headers.get("location")
            return self._foreign(f"{status}" + (f", pointing to {elsewhere}" if elsewhere else ""))
        if status == 429:
            return _Busy(error.as_error(), _retry_after(response))
        if status in _AWAY:
            return _Away(error.message)
        if status == 401:
            error.message = (
                "The service needs a valid API key. Set ONNXKILN_API_KEY (or api_key in Python)."
            )
        if error.code == ErrorCode.ROUTE_NOT_FOUND:
            error.message += " The URL should be the service's root."
            if response.url.path.endswith("/models"):
                error.message += " If it is, upgrade the service: it takes no ONNX models yet."
        return error.as_error(WrongUsage if submitting and status < 500 else KilnError)

    def _foreign(self, answer: str) -> KilnError:
        return KilnError(
            ErrorCode.SERVICE_UNREACHABLE,
            f"{self.http.base_url} answered {answer}, as no onnxkiln service would. Check the URL.",
        )


@dataclass(frozen=True)
class Service:
    url: str
    key: str = field(repr=False)
    reconnect_seconds: float

    @contextmanager
    def connect(self, emit: Emit, reached: bool = False) -> Iterator[Connection]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with httpx.Client(base_url=self.url, headers=headers, timeout=_TIMEOUT) as http:
            yield Connection(http, self.reconnect_seconds, emit, reached)

    def page(self, job_id: str) -> str:
        return f"{self.url}/ui/jobs/{job_id}"


def _timeout(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))


def _failure(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _retry_after(response: httpx.Response) -> int:
    seconds = response.headers.get("retry-after", "")
    return int(seconds[:9]) if seconds.isdecimal() else 0


def _events(lines: Iterable[str]) -> Iterator[dict[str, Any] | None]:
    """None for a ping."""
    for line in lines:
        if line.startswith(":"):
            yield None
        elif line.startswith("data:"):
            try:
                yield json.loads(line.removeprefix("data:"))
            except ValueError:  # The stream was cut inside it; it is asked for again.
                return
