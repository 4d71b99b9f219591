"""Show progress: a line for each stage and, in a terminal or a notebook, what runs just now."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from onnxkiln_workers.contract.progress import (
    Download,
    Emit,
    Log,
    Progress,
    StageFinished,
    StageStarted,
    Step,
)
from onnxkiln_workers.reporting.captions import printable, size

# A line, and its style.
Say = Callable[[str, str], None]
# Replaces the line that says what runs just now.
Update = Callable[[str], None]

# A download tells of every chunk, and Jupyter drops a kernel's output past 1,000 messages a second.
_REDRAW_SECONDS = 0.2


@contextmanager
def showing_progress(shown: bool = True, live: bool = True) -> Iterator[Emit]:
    """Without `live` there are only lines, and nothing that moves."""
    if not shown:
        yield lambda _: None
        return
    console = Console(stderr=True, highlight=False, soft_wrap=True)

    def say(line: str, style: str) -> None:
        console.print(Text(line, style))

    with ExitStack() as stack:
        if console.is_jupyter:
            cell = _Cell()
            stack.callback(cell.finish)
            yield _describing(cell.say, cell.update if live else None)
        # Several spinners would overwrite each other.
        elif live and console.is_terminal and threading.current_thread() is threading.main_thread():
            spinner = Spinner("dots", "starting", style="status.spinner")
            # The streams are the caller's, whose other threads may print.
            stack.enter_context(
                Live(
                    spinner,
                    console=console,
                    refresh_per_second=12,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
            )
            yield _describing(say, lambda line: spinner.update(text=Text(line)))
        else:
            yield _describing(say, None)


def _describing(say: Say, update: Update | None) -> Emit:
    downloads: set[str] = set()
    running = ""

    def show(progress: Progress) -> None:
        nonlocal running
        match progress:
            case StageStarted(stage=stage) if update:
                running = f"{stage}: "
                update(printable(stage))
            case StageStarted(stage=stage):
                say(printable(f"{stage} ..."), "")
            case StageFinished(stage=stage, seconds=seconds):
                say(printable(f"{stage} done in {seconds:.1f} s"), "green")
            case Download(file=file, done_bytes=done, total_bytes=total) if update:
                whole = f" of {size(total)}" if total else ""
                update(printable(f"fetching {file}: {size(done)}{whole}"))
            case Download(file=file, total_bytes=total) if file not in downloads:
                downloads.add(file)
                say(printable(f"  fetching {file}" + (f" ({size(total)})" if total else "")), "")
            case Log(step=Step(), message=message) if update:
                update(printable(running + message))
            case Log(level="warning", message=message):
                say(printable(f"  warning: {message}"), "yellow")
            case Log(message=message):
                say(printable(f"  {message}"), "dim")

    return show


class _Cell:
    """One output of a notebook, in plain text, which is redrawn. rich's own needs ipywidgets."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._lines: list[str] = []
        self._now = ""
        self._drawn_at: float | None = None

    def say(self, line: str, style: str) -> None:
        self._lines.append(line)
        self._draw()

    def update(self, line: str) -> None:
        # Only the figures are skipped: what is new may stand for minutes.
        is_new = line.partition(":")[0] != self._now.partition(":")[0]
        self._now = line
        if is_new or time.monotonic() - (self._drawn_at or 0) > _REDRAW_SECONDS:
            self._draw()

    def finish(self) -> None:
        if self._now:
            self._now = ""
            self._draw()

    def _draw(self) -> None:
        lines = [*self._lines, f"{self._now} ..."] if self._now else self._lines
        draw = self._handle.display if self._drawn_at is None else self._handle.update
        draw({"text/plain": "\n".join(lines)}, raw=True)
        self._drawn_at = time.monotonic()
