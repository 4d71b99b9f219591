"""Time every contender on the rows of one graph or generation, in turns, and check each result."""

import json
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks.contenders import PLAIN, Contender
from benchmarks.engines import Feed
from benchmarks.feeds import timed_feed
from benchmarks.table import CPU, ROUNDS, Row
from benchmarks.workshop import Failure, Workshop
from onnxkiln_workers.exporters.bundle.agreement import compare, expect
from onnxkiln_workers.pipeline.benchmark.timing import Rounds, speedup_of

TURN_SECONDS = 0.15
# Well above fp32 rounding, and far below what a wrong mask leaves. A GPU multiplies in TF32.
WRONG, WRONG_IN_TF32 = 1e-3, 5e-2

Process = subprocess.Popen
# Rows that differ only in precision share one process for the plain export, and their rounds.
Entries = dict[tuple[Row, Contender], Process]


def measure(workshop: Workshop, rows: list[Row], rounds: int | None = None) -> dict[Row, dict]:
    """For each row: the plain export's milliseconds, and each contender's figures or fault."""
    results = {row: {each.name: "failed" for each in workshop.entrants(row)} for row in rows}
    with ExitStack() as stack:
        loaded: dict[tuple[Contender, Path], Process] = {}
        workloads: dict[str, Entries] = {}
        for row in rows:
            for each in (each for each in workshop.entrants(row) if workshop.is_built(each, row)):
                if (build := (each, workshop.folder(each, row))) not in loaded:
                    loaded[build] = workshop.load(each, row)
                    stack.callback(loaded[build].wait)
                    stack.callback(loaded[build].kill)
                workloads.setdefault(row.words, {})[row, each] = loaded[build]
        for entries in workloads.values():
            for (row, contender), cell in _measure_workload(workshop, entries, rounds).items():
                results[row][contender.name] = cell
    return results


def _measure_workload(workshop: Workshop, entries: Entries, rounds: int | None) -> dict:
    first, _ = next(iter(entries))
    plain, feed = entries[first, PLAIN], timed_feed(first, workshop.folder(PLAIN, first))
    path, output = workshop.root / f"{first.title}.npz", workshop.root / "output.npy"
    np.savez(path, **feed)
    found = {}
    for process in dict.fromkeys(entries.values()):
        with suppress(Failure):
            _ask(process, path, 0 if first.new_tokens else 2, output)
            found[process] = np.load(output)
    path.unlink()
    if plain not in found or not is_right(first, workshop.provider, feed, *[found[plain]] * 2):
        raise Failure(f"The plain export failed on {first.title}; see its log in {workshop.root}.")
    right = [
        process
        for (row, _), process in entries.items()
        if process in found and is_right(row, workshop.provider, feed, found[plain], found[process])
    ]
    times = _take_turns(right, path, first, rounds or ROUNDS[first.suite])

    def cell(row: Row, contender: Contender, process: Process) -> dict | float | str:
        if process not in times:
            return "wrong" if process in found else "failed"
        if contender is PLAIN:
            return 1000 * float(np.median(times[plain]))
        figures = speedup_of([Rounds(times[plain], times[process])]).model_dump()
        return figures | {"accuracy": workshop.accuracy(contender, row)}

    return {entry: cell(*entry, process) for entry, process in entries.items()}


def is_right(row: Row, provider: str, feed: Feed, plain: np.ndarray, own: np.ndarray) -> bool:
    """A lower precision need only have the right shape and no NaN; its accuracy is reported."""
    is_full = row.precision == "fp32"
    if row.new_tokens:
        is_exact = is_full and provider == CPU
        return own.shape == (row.new_tokens,) and (not is_exact or np.array_equal(own, plain))
    if row.model.logits == "last":
        plain, own = plain[:, -1:], own[:, -1:]
    mask = feed.get("attention_mask")
    real = mask if mask is not None and mask.shape == plain.shape[:2] else None
    error = compare(own.astype(np.float32), expect(plain, real)).error
    bound = WRONG if provider == CPU else WRONG_IN_TF32
    return error is not None and (not is_full or error <= bound)


def _take_turns(
    processes: list[Process], feed: Path, row: Row, rounds: int
) -> dict[Process, np.ndarray]:
    """The first process is the plain export's, and sets the length of a turn."""
    # An untimed run wakes the threads and refills the caches. In many steps, that is lost.
    untimed, runs = 0, 1
    if row.new_tokens <= 1:
        untimed, runs = 1, max(1, int(TURN_SECONDS / min(_ask(processes[0], feed, 2))))
    times: dict[Process, list] = {process: [] for process in processes}
    for number in range(rounds):
        for process in list(times)[:: 1 if number % 2 else -1]:
            times[process].append(_ask(process, feed, untimed + runs)[untimed:])
    return {process: np.array(seconds) for process, seconds in times.items()}


def _ask(process: Process, feed: Path, runs: int, output: Path | None = None) -> list[float]:
    """Between turns a process is suspended: a default session's threads spin on after a run."""
    try:
        process.send_signal(signal.SIGCONT)
        print(json.dumps([str(feed), runs, output and str(output)]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())
    except (BrokenPipeError, ValueError) as error:
        raise Failure("A contender's process ended; see the logs.") from error
    finally:
        process.send_signal(signal.SIGSTOP)
