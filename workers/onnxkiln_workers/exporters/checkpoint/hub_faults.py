"""When the Hub fails: try again where that can help, and otherwise explain it."""

import errno
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import NoReturn, TypeVar

import requests
from huggingface_hub import errors
from tenacity import RetryCallState, Retrying, retry_if_exception_type

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, is_disk_full
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.exporters.checkpoint.xet_faults import with_errno, xet_fault

PAUSES_SECONDS: tuple[float, ...] = (1, 2, 4, 8)
# The Hub counts requests in windows of five minutes. A longer wait would only block the worker.
LONGEST_WAIT_SECONDS = 330
_SERVER_FAULTS = (500, 502, 503, 504)
_SPELLING_FIRST = (
    "Check the spelling of the id first. If the model is private, set HF_TOKEN to a token that may "
    "read it."
)

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class HubCalls:
    """Makes the calls about one model."""

    model_id: str
    revision: str | None
    has_token: bool
    emit: Emit

    def ask(self, call: Callable[[], Answer]) -> Answer:
        """A call to the Hub's API, which the client never repeats."""
        return self._repeat(call, lambda: 0, client_repeats=False)

    def fetch(self, call: Callable[[], Answer], arrived: Callable[[], int] = lambda: 0) -> Answer:
        """A call for a file. It is tried for as long as more bytes have `arrived` each time."""
        return self._repeat(call, arrived, client_repeats=True)

    def _repeat(
        self, call: Callable[[], Answer], arrived: Callable[[], int], client_repeats: bool
    ) -> Answer:
        most = arrived()

        def pause(state: RetryCallState) -> float:
            nonlocal most
            if arrived() > most:
                most, state.attempt_number = arrived(), 1
            return max(asked_wait(_cause(state)), (*PAUSES_SECONDS, 0)[state.attempt_number - 1])

        def stop(state: RetryCallState) -> bool:
            spent = state.attempt_number > _retries(_cause(state), client_repeats)
            return spent or state.upcoming_sleep > LONGEST_WAIT_SECONDS

        return Retrying(
            retry=retry_if_exception_type((OSError, RuntimeError)),  # hf_xet raises both.
            wait=pause,
            stop=stop,
            before_sleep=self._warn,
            sleep=time.sleep,
            retry_error_callback=self._give_up,
        )(call)

    def _warn(self, state: RetryCallState) -> None:
        cause, pause = _briefly(_cause(state)), state.upcoming_sleep
        notice = f"The Hub failed ({cause}). Trying again in {pause:.0f} s."
        self.emit(Log(level="warning", message=notice))

    def _give_up(self, state: RetryCallState) -> NoReturn:
        cause = _cause(state)
        raise _explain(cause, self.model_id, self.revision, self.has_token) from cause


def _cause(state: RetryCallState) -> BaseException:
    """Raises what is this machine's fault, such as a full disk."""
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    # A failed download is reported as a miss in the cache, with the real failure as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError):
        return error.__cause__ or error
    error = with_errno(error)
    if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        _raise_if_local(error)
    return error


def _raise_if_local(error: OSError) -> None:
    if is_disk_full(error):
        raise KilnError(
            ErrorCode.DISK_FULL,
            "The disk that holds the cache of Hub models is full. Free some space there, or set "
            "HF_HOME to a folder on another disk.",
        ) from error
    if error.errno in (errno.EACCES, errno.EROFS):
        raise KilnError(
            ErrorCode.STORAGE_UNUSABLE,
            f"The cache of Hub models cannot be written ({error.strerror}). Let the user that "
            "runs onnxkiln write to it, or set HF_HOME to another folder.",
        ) from error
    if error.errno:
        raise error


def _retries(error: BaseException, client_repeats: bool) -> int:
    if xet := xet_fault(error):
        if xet.unreachable or xet.is_expired:
            return 1
        return len(PAUSES_SECONDS) if xet.is_busy or not xet.status else 0
    status = status_of(error)
    if status == 429 or asked_wait(error) or _was_cut(error):
        return len(PAUSES_SECONDS)
    # It has already, for each of the faults below, but it asks only once for its pass to Xet.
    if client_repeats and "/xet-read-token/" not in _url_of(error):
        return 0
    if status in _SERVER_FAULTS:
        return len(PAUSES_SECONDS)
    # Mostly there is no network, or the address is wrong, and that should be said soon.
    return int(isinstance(error, requests.ConnectionError | requests.Timeout))


def asked_wait(error: BaseException) -> float:
    """In seconds; 0 if the Hub named none."""
    response = getattr(error, "response", None)
    if response is None or response.status_code not in (429, *_SERVER_FAULTS):
        return 0
    headers = response.headers
    stated = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", stated):
        return int(stated)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(stated).timestamp() - time.time())
    # The Hub's own header: no requests remain, for t seconds.
    found = re.search(r"\br=0;\s*t=([0-9]{1,9})", headers.get("RateLimit", ""))
    return int(found[1]) if found else 0


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _url_of(error: BaseException) -> str:
    return getattr(getattr(error, "request", None), "url", None) or ""


def _was_cut(error: BaseException) -> bool:
    # The client's check of a file's size raises a bare OSError.
    broken = isinstance(error, requests.exceptions.ChunkedEncodingError | RuntimeError)
    return broken or type(error) is OSError


def _briefly(error: BaseException) -> str:
    """The exception's own text is left out: it can hold a signed URL or a proxy's password."""
    if xet := xet_fault(error):
        return f"its Xet storage {xet.cause}"
    if status := status_of(error):
        return f"it answered {status}"
    return "a download was cut short" if _was_cut(error) else type(error).__name__


def _explain(error: BaseException, model: str, revision: str | None, token: bool) -> KilnError:
    if xet := xet_fault(error):
        return KilnError(
            ErrorCode.HUB_UNREACHABLE,
            f"The Hub has {model}, but its Xet storage {xet.cause}. {xet.way_out}",
        )
    status = status_of(error)
    account = (
        "the account behind HF_TOKEN" if token else "an account, and set HF_TOKEN to its token"
    )
    if isinstance(error, errors.GatedRepoError):
        return KilnError(
            ErrorCode.MODEL_GATED,
            f"{model} is gated. Accept its terms on its Hub page with {account}.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return KilnError(
            ErrorCode.REVISION_NOT_FOUND,
            f"{model} has no revision {revision!r}. Name one of its branches, tags or commits, "
            "or leave the revision out.",
        )
    if status in (401, 403) and token:
        return KilnError(
            ErrorCode.MODEL_PRIVATE,
            f"The Hub refused HF_TOKEN for {model}. Check the spelling of the id first, then "
            "that the token is valid and may read this repository.",
        )
    if status == 401:
        return KilnError(
            ErrorCode.MODEL_PRIVATE,
            f"{model} does not exist or is private; without a token the Hub does not say which. "
            f"{_SPELLING_FIRST}",
        )
    if status in (403, 404, 410) or isinstance(error, errors.DisabledRepoError):
        return KilnError(
            ErrorCode.MODEL_NOT_FOUND,
            f"The Hub does not serve {model} (it answered {status}). {_SPELLING_FIRST}",
        )
    if status == 429:
        wait = asked_wait(error)
        return KilnError(
            ErrorCode.HUB_UNREACHABLE,
            f"The Hub refused {model} for too many requests (it answered 429). Try again "
            + (f"in {wait:,.0f} s" if wait else "later")
            + ("." if token else ", or set HF_TOKEN, which raises its limit."),
        )
    if status in _SERVER_FAULTS:
        return KilnError(
            ErrorCode.HUB_UNREACHABLE,
            f"The Hub failed to serve {model} (it answered {status}). Try again later, or set "
            "HF_HUB_OFFLINE=1 to use a model downloaded earlier.",
        )
    return unreachable(model, _briefly(error))


def unreachable(model: str, cause: str) -> KilnError:
    return KilnError(
        ErrorCode.HUB_UNREACHABLE,
        f"Could not get {model} from the Hub ({cause}). Check the network, the proxy and "
        "HF_ENDPOINT and try again, or set HF_HUB_OFFLINE=1 to use a model downloaded earlier.",
    )
