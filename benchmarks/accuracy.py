"""Compare a build with the plain export: `accuracy ROW_NUMBER PROVIDER ENGINE PLAIN BUILD RESULT`.

This shares neither samples nor arithmetic with the job's own accuracy check, which it judges too.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import cases
from benchmarks.engines import WHISPER_PROMPT, Feed
from benchmarks.table import CPU, ROWS, Model, Row


def scores(model: Model, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Means over all texts or tokens. A pair is the reference's rows, and the candidate's."""
    found: dict[str, list[np.ndarray]] = {}
    for expected, actual in pairs:
        for name, values in _each_row(model, expected.astype(float), actual.astype(float)).items():
            found.setdefault(name, []).append(values)
    return {name: float(np.concatenate(parts).mean()) for name, parts in found.items()}


def _each_row(model: Model, expected: np.ndarray, actual: np.ndarray) -> dict[str, np.ndarray]:
    if model.task == "feature-extraction":
        lengths = np.linalg.norm(expected, axis=-1) * np.linalg.norm(actual, axis=-1)
        return {"cosine": (expected * actual).sum(-1) / lengths}
    agrees = (expected.argmax(-1) == actual.argmax(-1)) & ~np.isnan(actual).any(-1)
    if model.task == "text-classification":
        return {"labels": agrees}
    log_p, log_q = _log_softmax(expected), _log_softmax(actual)
    divergence = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    return {"top token" if model.is_decoder else "labels": agrees, "KL": divergence}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def judged(model: Model, case: Feed, output: np.ndarray) -> np.ndarray:
    """A row for each text or image of an encoder, and for each token of a decoder."""
    if model.task == "feature-extraction":
        mask = case["attention_mask"][..., None]
        return (output * mask).sum(1) / mask.sum(1)
    if model.hears:  # The tokens of its prompt are given, and not chosen.
        return output[0, len(WHISPER_PROMPT) - 1 - case["decoder_input_ids"].size :]
    return output[0] if model.is_decoder else output


def _rows(row: Row, provider: str, engine: str, plain: Path, folder: Path) -> Iterator[np.ndarray]:
    outputs = import_module(f"benchmarks.engines.{engine}").outputs(row, provider, plain, folder)
    for case, output in zip(cases.read(plain), outputs, strict=True):
        yield judged(row.model, case, output)


def _reference(row: Row, plain: Path) -> Iterable[np.ndarray]:
    """The plain export's outputs on the CPU, kept for the next contender."""
    path = plain.with_name("reference.npz")
    if not path.exists():
        unfinished = plain.with_name("unfinished.npz")
        np.savez(unfinished, *_rows(row, CPU, "session", plain, plain))
        unfinished.rename(path)
    return np.load(path).values()


def main() -> None:
    number, provider, engine, *paths = sys.argv[1:]
    row, (plain, folder, result) = ROWS[int(number)], map(Path, paths)
    pairs = zip(_reference(row, plain), _rows(row, provider, engine, plain, folder), strict=True)
    result.write_text(json.dumps(scores(row.model, pairs)))


if __name__ == "__main__":
    main()
