"""Time every contender on the rows of one graph, in turns, and check what each computes."""

import json
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks.contenders import OURS, PLAIN, STOCK, Contender, entrants
from benchmarks.feeds import Feed, input_shapes, timed_feed
from benchmarks.table import CPU, Row
from benchmarks.workshop import Failure, Workshop
from onnxkiln_workers.exporters.bundle.agreement import compare, expect
from onnxkiln_workers.pipeline.benchmark.timing import Rounds, speedup_of

ROUNDS = 16
TURN_SECONDS = 0.15
# Well above fp32 rounding, and far below what a wrong mask leaves. A GPU multiplies in TF32.
WRONG, WRONG_IN_TF32 = 1e-3, 5e-2

Loaded = dict[Contender, subprocess.Popen]


def measure(workshop: Workshop, rows: list[Row]) -> dict[str, dict]:
    """For each row: the plain export's milliseconds, and each contender's figures or fault."""
    everyone = entrants(rows[0], workshop.provider)
    shapes = input_shapes(workshop.folder(PLAIN, rows[0]) / rows[0].graph(merged=True))
    with ExitStack() as stack:
        loaded: Loaded = {}
        for contender in (each for each in everyone if workshop.is_built(each, rows[0])):
            loaded[contender] = workshop.load(contender, rows[0])
            stack.callback(loaded[contender].wait)
            stack.callback(loaded[contender].kill)
        failed = {contender.name: "failed" for contender in everyone}
        return {
            row.title: failed | _measure_row(workshop, row, timed_feed(row, shapes), loaded)
            for row in rows
        }


def _measure_row(workshop: Workshop, row: Row, feed: Feed, loaded: Loaded) -> dict:
    path, output = workshop.root / f"{row.title}.npz", workshop.root / "output.npy"
    np.savez(path, **feed)
    found = {}
    for contender, process in loaded.items():
        with suppress(Failure):
            _ask(process, path, 2, output)
            found[contender] = np.load(output)[:, -1 if row.model.logits == "last" else 0 :]
    if PLAIN not in found:
        raise Failure(f"The plain export failed on {row.title}; see its log in {workshop.root}.")
    path.unlink()
    mask = feed.get("attention_mask")
    real = mask if mask is not None and mask.shape == found[PLAIN].shape[:2] else None
    expected, bound = expect(found[PLAIN], real), _bound(row, workshop.provider)
    errors = {each: compare(own.astype(np.float32), expected).error for each, own in found.items()}
    right = {each: loaded[each] for each, e in errors.items() if e is not None and e <= bound}

    times = _take_turns(right, path)
    results: dict = {contender.name: "wrong" for contender in found}
    for contender, seconds in times.items():
        figures = results[contender.name] = speedup_of([Rounds(times[PLAIN], seconds)]).model_dump()
        if row.precision != "fp32" and contender is not PLAIN:
            figures["accuracy"] = workshop.accuracy(contender, row)
        if contender is OURS and STOCK in times:
            figures["over stock"] = speedup_of([Rounds(times[STOCK], seconds)]).value
    return results | {PLAIN.name: 1000 * float(np.median(times[PLAIN]))}


def _bound(row: Row, provider: str) -> float:
    """A lower precision need only have the right shape and no NaN; its accuracy is reported."""
    if row.precision != "fp32":
        return np.inf
    return WRONG if provider == CPU else WRONG_IN_TF32


def _take_turns(loaded: Loaded, feed: Path) -> dict[Contender, np.ndarray]:
    runs = max(1, int(TURN_SECONDS / min(_ask(loaded[PLAIN], feed, 2))))
    times: dict[Contender, list] = {contender: [] for contender in loaded}
    for number in range(ROUNDS):
        for contender in list(times)[:: 1 if number % 2 else -1]:
            # The first run wakes the threads and refills the caches.
            times[contender].append(_ask(loaded[contender], feed, runs + 1)[-runs:])
    return {contender: np.array(seconds) for contender, seconds in times.items()}


def _ask(
    process: subprocess.Popen, feed: Path, runs: int, output: Path | None = None
) -> list[float]:
    """Between turns a process is suspended: a default session's threads spin on after a run."""
    try:
        process.send_signal(signal.SIGCONT)
        print(json.dumps([str(feed), runs, output and str(output)]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())
    except (BrokenPipeError, ValueError) as error:
        raise Failure("A contender's process ended; see the logs.") from error
    finally:
        process.send_signal(signal.SIGSTOP)
