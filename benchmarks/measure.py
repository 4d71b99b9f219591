"""Time every contender on the rows of one graph, in turns, and check what each computes."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from benchmarks.contenders import PLAIN, Contender, Failure, ask
from benchmarks.table import Row
from workers.pipeline.checks.timing import Rounds, speedup_of
from workers.tasks.agreement import compare, expect

ROUNDS = 16
TURN_SECONDS = 0.15
# Well above fp32 rounding, and far below what a wrong mask leaves.
WRONG = 1e-3


def measure(work: Path, rows: list[Row], contenders: list[Contender]) -> dict[str, dict]:
    """For each row: the plain export's milliseconds, and each contender's speed-up or fault."""
    loaded = {contender: contender.load(work, rows[0]) for contender in contenders}
    try:
        return {row.title: _measure_row(work, row, loaded) for row in rows}
    finally:
        for process in loaded.values():
            process.kill()
            process.wait()


def _measure_row(work: Path, row: Row, loaded: dict) -> dict:
    feed, path, output = _feed(work, row), work / f"{row.title}.npz", work / "output.npy"
    np.savez(path, **feed)
    results: dict = {contender.name: "failed" for contender in loaded}
    times: dict[Contender, list] = {}
    for contender, process in loaded.items():  # the plain export is first
        with suppress(Failure):
            seconds = ask(process, path, 3, output)[-1]
            found = np.load(output)[:, -1:] if row.model.logits == "last" else np.load(output)
            if contender is PLAIN:
                mask = feed.get("attention_mask")
                real = mask if mask is not None and mask.shape == found.shape[:2] else None
                expected, runs = expect(found, real), max(1, int(TURN_SECONDS / seconds))
            error = compare(found, expected).error
            if error is None or error > WRONG:
                results[contender.name] = "wrong"
            else:
                times[contender] = []
    path.unlink()
    for number in range(ROUNDS):
        for contender in list(times)[:: 1 if number % 2 else -1]:
            # The first run wakes the threads and refills the caches, where runs are short.
            times[contender].append(ask(loaded[contender], path, runs + (runs > 1))[-runs:])
    for contender, seconds in times.items():
        rounds = Rounds(np.array(times[PLAIN]), np.array(seconds))
        results[contender.name] = speedup_of([rounds]).model_dump()
    return results | {PLAIN.name: 1000 * float(np.median(times[PLAIN]))}


def _feed(work: Path, row: Row) -> dict[str, np.ndarray]:
    graph = onnx.load(PLAIN.folder(work, row.model) / row.graph(merged=True)).graph
    random, batch, length = np.random.default_rng(0), len(row.lengths), max(row.lengths)
    positions = np.arange(row.cache + length)
    known = {
        "input_ids": random.integers(1000, 20000, (batch, length)),
        "attention_mask": (positions < row.cache + np.array(row.lengths)[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
        "position_ids": np.tile(positions[row.cache :], (batch, 1)),
        "cache_position": positions[row.cache :],
        "encoder_attention_mask": np.ones((batch, row.source), np.int64),
        "use_cache_branch": np.array([True]),
    }

    def noise(value: onnx.ValueInfoProto) -> np.ndarray:
        if value.name == "input_features":
            return random.standard_normal((batch, 80, 3000), np.float32)
        open_size = row.source if "encoder" in value.name else row.cache
        shape = [dim.dim_value or open_size for dim in value.type.tensor_type.shape.dim[1:]]
        return random.standard_normal((batch, *shape), np.float32) / 4

    return {v.name: known[v.name] if v.name in known else noise(v) for v in graph.input}
