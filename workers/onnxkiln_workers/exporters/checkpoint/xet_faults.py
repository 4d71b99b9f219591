"""Read the errors of hf_xet, which moves the Hub's large files to and from its Xet storage.

They are built-in exceptions with neither a response nor an errno: all that they know is in their
text. That text also holds URLs, so it is never shown.
"""

import errno
import os
import re
from dataclasses import dataclass

WITHOUT_XET = "set HF_HUB_DISABLE_XET=1 to do without Xet"
# Early releases raise a RuntimeError with the last label for everything.
_LABEL = re.compile(
    r"(Network error|Rate limited|Server error|Timeout|I/O error|Authentication error|Not found"
    r"|Data integrity error|Internal error|Data processing error): "
)
_STATUS = re.compile(r"HTTP status \w+ error \(([0-9]{3})")
# A connection that breaks is an "I/O error" too, so only the number tells the disk's faults.
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


@dataclass(frozen=True)
class XetFault:
    status: int | None  # Of the storage's answer, if a whole one came.
    unreachable: bool

    @property
    def is_busy(self) -> bool:
        return self.status in (408, 429) or (self.status or 0) >= 500

    @property
    def is_expired(self) -> bool:
        """The storage never sees HF_TOKEN, only a short-lived pass, which each try gets anew."""
        return self.status in (401, 403)

    @property
    def cause(self) -> str:
        if self.unreachable:
            return "could not be reached"
        if self.status == 429:
            return "answered 429, for too many requests"
        return f"answered {self.status}" if self.status else "broke the transfer off"

    @property
    def way_out(self) -> str:
        if self.unreachable:
            return f"Let the firewall and the proxy pass *.xethub.hf.co, or {WITHOUT_XET}."
        if self.is_busy:
            return "Try again later."
        return f"Try again, and if it fails again, {WITHOUT_XET}."


def xet_fault(error: BaseException) -> XetFault | None:
    """None for any other library's error."""
    if not _LABEL.match(text := str(error)):
        return None
    found = _STATUS.search(text)
    return XetFault(int(found[1]) if found else None, "error sending request" in text)


def with_errno(error: BaseException) -> BaseException:
    """A fault of the disk as Python would have raised it. Any other error as it is."""
    if xet_fault(error) and not isinstance(error, ConnectionError):
        for number in _DISK_ERRNOS:
            if f"(os error {number})" in str(error):
                return OSError(number, os.strerror(number))
    return error
