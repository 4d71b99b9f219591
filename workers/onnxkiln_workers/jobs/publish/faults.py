"""Why a push failed, in words that hold no secret, and whether another try can help."""

import errno
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from huggingface_hub.errors import OfflineModeIsEnabled

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, is_disk_full
from onnxkiln_workers.contract.secrets import hide_values
from onnxkiln_workers.exporters.checkpoint.hub_faults import asked_wait, status_of
from onnxkiln_workers.exporters.checkpoint.xet_faults import with_errno, xet_fault

# `later`: once someone has seen to the token, the settings or the disk.
Retry = Literal["soon", "later", "never"]
_MAX_QUOTE = 300


class PushFailed(KilnError):
    def __init__(self, message: str, retry: Retry, wait_seconds: int = 0) -> None:
        super().__init__(ErrorCode.PUBLISH_FAILED, message)
        self.retry = retry
        self.wait_seconds = wait_seconds


@contextmanager
def explaining(token: str, token_name: str) -> Iterator[None]:
    try:
        yield
    except KilnError:
        raise
    except Exception as error:  # The Hub's client and its uploaders raise many kinds.
        raise _explain(error, token, token_name) from None


def _explain(error: BaseException, token: str, token_name: str) -> PushFailed:
    """An exception's own text can hold a signed URL or a proxy's password."""
    cause = error
    while status_of(cause) is None and cause.__cause__:
        cause = cause.__cause__
    cause, status = with_errno(cause), status_of(cause)
    if isinstance(cause, OfflineModeIsEnabled):
        return PushFailed("HF_HUB_OFFLINE is set. Unset it to publish.", "later")
    if is_disk_full(cause):
        return PushFailed("The disk is full. Free some space.", "later")
    if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EROFS):
        return PushFailed(
            f"A file of the artifact or of the Hub's cache cannot be used ({cause.strerror}). "
            "Check their permissions, or set HF_HOME to another folder.",
            "later",
        )
    if xet := xet_fault(cause):
        passing = xet.is_busy or xet.is_expired or not xet.status
        message = f"The Hub's Xet storage {xet.cause}. {xet.way_out}"
        return PushFailed(message, "soon" if passing else "later")
    if status is None:
        return PushFailed(
            f"The Hub could not be reached, or the upload broke off ({type(cause).__name__}). "
            "Check the network, the proxy and HF_ENDPOINT.",
            "soon",
        )
    # What is wrong with a card is in the outer error.
    said = str(error) if type(error) is ValueError else getattr(cause, "server_message", None)
    words = " ".join(re.sub(r"\S+://\S+", "", hide_values(said or "", {"TOKEN": token})).split())
    words = "".join(filter(str.isprintable, words))[:_MAX_QUOTE].rstrip(".")
    answer = f"The Hub answered {status}" + (f" ({words})." if words else ".")
    if status in (401, 403, 404):
        advice = f"Check that {token_name} is valid, and may create the repository and write to it."
        return PushFailed(f"{answer} {advice}", "later")
    if status == 412:
        return PushFailed("Someone else committed to the repository during the push.", "soon")
    passing = status in (408, 409, 429) or status >= 500
    return PushFailed(answer, "soon" if passing else "never", math.ceil(asked_wait(cause)))
