"""With this folder on PYTHONPATH, Python lacks what it lacks on Windows."""

import asyncio  # noqa: F401  (it and subprocess have Windows versions, which need none of it)
import mmap
import os
import re
import select
import signal
import socket
import sys

for name in "fcntl resource pwd grp termios tty pty syslog readline".split():
    sys.modules[name] = None

os.supports_dir_fd.clear()  # By this, shutil chooses how it removes a folder.

ABSENT = {
    os: r"fork\w*|register_at_fork|killpg|[gs]et(e|re|res)?[ug]id|[gs]et(pgid|pgrp|sid|groups)|"
    r"sched_\w+|uname|\w?chown|f?statvfs|sysconf\w*|nice|mkfifo|lockf|p(read|write)v?|sendfile|"
    r"wait(3|4|id)|fdatasync|getloadavg|O_(NOFOLLOW|DIRECTORY|NONBLOCK|CLOEXEC|SYNC)",
    signal: r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$)\w+|alarm|pause|pthread_\w+|"
    r"[gs]etitimer|sig(interrupt|wait\w*|pending|timedwait)",
    mmap: r"(PROT|MAP|MADV)_\w+",
    select: r"e?poll|POLL\w+",
    socket: "AF_UNIX",
}
for module, pattern in ABSENT.items():
    for name in filter(re.compile(pattern).fullmatch, dir(module)):
        delattr(module, name)
