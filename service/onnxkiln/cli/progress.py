"""Show the pipeline's progress on standard error: a line per stage, and a spinner on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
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


@contextmanager
def showing_progress() -> Iterator[Emit]:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    downloads: set[str] = set()
    running = ""

    def say(line: str, style: str = "") -> None:
        console.print(Text(printable(line), style))

    with console.status("starting") as spinner:

        def show(progress: Progress) -> None:
            nonlocal running
            match progress:
                case StageStarted(stage=stage):
                    running = f"{stage}: "
                    spinner.update(Text(printable(stage)))
                    if not console.is_terminal:
                        say(f"{stage} ...")
                case StageFinished(stage=stage, seconds=seconds):
                    say(f"{stage} done in {seconds:.1f} s", "green")
                case Download(file=file, done_bytes=done, total_bytes=total):
                    whole = f" of {size(total)}" if total else ""
                    spinner.update(Text(printable(f"fetching {file}: {size(done)}{whole}")))
                    if not console.is_terminal and file not in downloads:
                        downloads.add(file)
                        say(f"  fetching {file}" + (f" ({size(total)})" if total else ""))
                case Log(step=Step(), message=message) if console.is_terminal:
                    spinner.update(Text(printable(running + message)))
                case Log(level="warning", message=message):
                    say(f"  warning: {message}", "yellow")
                case Log(message=message):
                    say(f"  {message}", "dim")

        yield show
