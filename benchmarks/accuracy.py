"""Compare one build with the plain fp32 export: `accuracy ROW_NUMBER PROVIDER PLAIN BUILD RESULT`.

This shares neither texts nor arithmetic with the job's own accuracy check, which it judges too.
"""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.feeds import Feed, feed_for, fitted, input_shapes
from benchmarks.table import ROWS, Model, Row
from onnxkiln_workers.pipeline.runtime.binding import run_once
from onnxkiln_workers.pipeline.runtime.sessions import open_session

TEXTS = Path(__file__).with_name("texts.txt")
BATCH = 8  # for encoders, whose dynamic scales depend on a row's neighbours
# BART would copy a whole text with near certainty, at any precision; filling gaps is its real task.
MASK_EVERY = 5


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
    if not model.is_decoder:
        return {"labels": agrees}
    log_p, log_q = _log_softmax(expected), _log_softmax(actual)
    return {"top token": agrees, "KL": (np.exp(log_p) * (log_p - log_q)).sum(-1)}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def outputs(row: Row, provider: str, plain: Path, folder: Path) -> Iterator[np.ndarray]:
    """A row for each text of an encoder, and for each token of a decoder."""
    from tokenizers import Tokenizer

    model, texts = row.model, TEXTS.read_text().splitlines()
    tokenizer = Tokenizer.from_file(str(plain / "tokenizer.json"))
    tokenizer.no_padding()
    shapes = input_shapes(plain / row.graph(merged=True))
    session = cache(lambda name: open_session(folder / name, provider))

    def run(name: str, feed: Feed) -> np.ndarray:
        return run_once(session(name), fitted(feed, session(name)))[0]

    size = 1 if model.is_decoder else BATCH
    for start in range(0, len(texts), size):
        rows = [tokenizer.encode(text).ids for text in texts[start : start + size]]
        lengths = np.array([len(ids) for ids in rows])
        tokens = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in rows])
        if model.has_two_stacks:
            source = tokens.copy()
            source[:, MASK_EVERY - 1 : -1 : MASK_EVERY] = tokenizer.token_to_id("<mask>")
            encoded = {"input_ids": source, "attention_mask": np.ones_like(source)}
            # The decoder starts from the token that ends a text.
            feed = feed_for(shapes, np.roll(tokens, 1), lengths, source=source.shape[1])
            feed["encoder_hidden_states"] = run("encoder_model.onnx", encoded)
            merged = row.graph(merged=True)
            yield run(merged if (folder / merged).exists() else "decoder_model.onnx", feed)[0]
            continue
        feed = feed_for(shapes, tokens, lengths)
        result = run("model.onnx", feed)
        if model.task == "feature-extraction":
            result = (result * feed["attention_mask"][..., None]).sum(1) / lengths[:, None]
        yield result[0] if model.is_decoder else result


def _reference(row: Row, plain: Path) -> Iterable[np.ndarray]:
    """The plain export's outputs on the CPU, kept for the next contender."""
    path = plain / f"reference-{hashlib.sha256(TEXTS.read_bytes()).hexdigest()[:12]}.npz"
    if not path.exists():
        np.savez(unfinished := plain / "unfinished.npz", *outputs(row, "cpu", plain, plain))
        unfinished.rename(path)
    return np.load(path).values()


def main() -> None:
    number, provider, *paths = sys.argv[1:]
    row, (plain, folder, result) = ROWS[int(number)], map(Path, paths)
    pairs = zip(_reference(row, plain), outputs(row, provider, plain, folder), strict=True)
    result.write_text(json.dumps(scores(row.model, pairs)))


if __name__ == "__main__":
    main()
