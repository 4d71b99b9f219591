"""A command that is told to stop tidies up first."""

import signal

# Windows has no SIGHUP.
_STOPS = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else [])]


def exit_on_signals() -> None:
    for number in _STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As `nohup` leaves SIGHUP.
            signal.signal(number, _exit)


def ignore_signals() -> None:
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)


def _exit(number: int, frame: object) -> None:
    ignore_signals()
    raise SystemExit(128 + number)
