"""The REST API as `submit` uses it. Every call can be repeated, and is, while the service is away.

The service may be of a newer release, so only the fields that are needed are read.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from onnxkiln.cli.failures import WrongUsage
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import GateResult
from onnxkiln_workers.contract.progress import Download, Emit, Log, Progress

# The event stream has a ping every 15 s, so a longer silence means a dead connection.
_TIMEOUT = httpx.Timeout(60, connect=10)
_PAUSE_SECONDS = 1
# Until the service has been reached once, a wrong URL is likelier than a restart.
_FIRST_CONTACT_SECONDS = 5
_AWAY = (408, 502, 503, 504)
_RATE_LIMITED = "A proxy before the service asks for fewer requests (HTTP 429)."
_TOO_LARGE_FOR_PROXY = (
    "A proxy before the service refuses a request of this size (HTTP 413). "
    "Send fewer samples, or raise its limit."
)
_PROGRESS: TypeAdapter[Progress] = TypeAdapter(Progress)

T = TypeVar("T")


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
    reused_from: str | None = None
    finished_at: str | None = None
    links: dict[str, Any]
    # All of it, as the service wrote it.
    text: str = ""


class _Upload(BaseModel):
    id: str
    kind: str
    count: int


class _Away(Exception):
    """The service cannot answer now."""


class _Busy(_Away):
    """It answers, and asks for the call to be made later."""

    def __init__(self, error: KilnError, seconds: float) -> None:
        self.error, self.seconds = error, seconds


@dataclass
class Client:
    http: httpx.Client
    patience_seconds: float
    emit: Emit
    _reached: bool = False
    _away_since: float | None = None

    def upload(self, name: str, content: bytes) -> str:
        """Returns the id of the samples, which is the same however often they are sent."""
        files = {"files": (name, content)}
        body = self._persist(lambda: self._read("POST", "/samples", files=files))
        try:
            upload = _Upload.model_validate_json(body)
        except ValidationError:
            raise self._foreign("with something that is not an upload") from None
        self.emit(Log(message=f"Uploaded {upload.count:,} samples ({upload.kind}): {upload.id}"))
        return upload.id

    def submit(self, body: dict[str, Any]) -> RemoteJob:
        headers = {"Idempotency-Key": uuid.uuid4().hex}  # The answer may get lost, not the job.
        return self._persist(lambda: self._job("POST", "/optimize", json=body, headers=headers))

    def wait(self, job_id: str) -> RemoteJob:
        """Show each of the job's events once, and return the job when it has ended."""
        last_id = 0

        def follow() -> RemoteJob:
            nonlocal last_id
            headers = {"Last-Event-ID": str(last_id)}
            # Only the job itself decides, so a proxy that breaks streams costs just the progress.
            with (
                suppress(httpx.TransportError, _Away),
                self._open("GET", f"/jobs/{job_id}/events", headers=headers) as response,
            ):
                for event in _events(response):
                    last_id = event.get("id", last_id)
                    with suppress(ValidationError):  # A status, or a kind that is new.
                        self.emit(_PROGRESS.validate_python(event))
            return self._job("GET", f"/jobs/{job_id}")

        while (job := self._persist(follow)).finished_at is None:
            time.sleep(_PAUSE_SECONDS)
        return job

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
        while True:
            try:
                return call()
            except _Busy as busy:
                self._reached = True
                self._wait_for_room(busy)
            except (httpx.TransportError, _Away) as error:
                self._reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                self._pause(str(error) or type(error).__name__)

    def _pause(self, cause: str) -> None:
        limit = self.patience_seconds
        limit = limit if self._reached else min(limit, _FIRST_CONTACT_SECONDS)
        if self._seconds_left(limit, "The service does not answer.") <= 0:
            advice = "Raise --reconnect-seconds." if self._reached else "Check --url."
            raise KilnError(
                ErrorCode.SERVICE_UNREACHABLE,
                f"{self.http.base_url} does not answer ({cause}). {advice}",
            )
        time.sleep(_PAUSE_SECONDS)

    def _wait_for_room(self, busy: _Busy) -> None:
        left = self._seconds_left(self.patience_seconds, busy.error.message)
        if left <= 0:
            advice = "Raise --reconnect-seconds to wait longer."
            raise KilnError(busy.error.code, f"{busy.error.message} {advice}")
        time.sleep(min(left, max(busy.seconds, _PAUSE_SECONDS)))

    def _seconds_left(self, limit: float, cause: str) -> float:
        if self._away_since is None:
            self._away_since = time.monotonic()
            self.emit(Log(level="warning", message=f"{cause} Trying again for {limit:g} s."))
        return limit - (time.monotonic() - self._away_since)

    def _job(self, method: str, path: str, **options: Any) -> RemoteJob:
        body = self._read(method, path, **options)
        try:
            return RemoteJob.model_validate_json(body).model_copy(update={"text": body.decode()})
        except ValidationError:
            raise self._foreign("with something that is not a job") from None

    def _read(self, method: str, path: str, **options: Any) -> bytes:
        with self._open(method, path, **options) as response:
            return response.read()

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        with self.http.stream(method, path, **options) as response:
            if not response.is_success:
                raise self._refusal(response, submitting=method == "POST")
            self._reached, self._away_since = True, None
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
            if status in _AWAY or not submitting:
                return _Away(f"HTTP {status}")
            elsewhere = response.headers.get("location")
            return self._foreign(f"{status}" + (f", pointing to {elsewhere}" if elsewhere else ""))
        if status == 429:
            return _Busy(error.as_error(), _retry_after(response))
        if status in _AWAY:
            return _Away(error.message)
        if status == 401:
            error.message = "The service needs a valid API key. Set ONNXKILN_API_KEY to one."
        if error.code == ErrorCode.ROUTE_NOT_FOUND:
            error.message += " Give --url the service's root."
        return error.as_error(WrongUsage if submitting and status < 500 else KilnError)

    def _foreign(self, answer: str) -> KilnError:
        return KilnError(
            ErrorCode.SERVICE_UNREACHABLE,
            f"{self.http.base_url} answered {answer}, as no onnxkiln service would. Check --url.",
        )


@contextmanager
def connect(url: str, key: str, patience_seconds: float, emit: Emit) -> Iterator[Client]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT) as http:
        yield Client(http, patience_seconds, emit)


def _retry_after(response: httpx.Response) -> int:
    seconds = response.headers.get("retry-after", "")
    return int(seconds[:9]) if seconds.isdecimal() else 0


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    for line in response.iter_lines():
        if line.startswith("data:"):
            try:
                yield json.loads(line.removeprefix("data:"))
            except ValueError:  # The stream was cut inside it; it is asked for again.
                return
