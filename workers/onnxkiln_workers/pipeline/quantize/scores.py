"""Accuracy, F1, rank correlation and word error rate: answers against the samples' labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from onnxkiln_workers.contract.accuracy import Score, ScoreResult
from onnxkiln_workers.exporters.bundle.accuracy import Head, Scoring, Truth
from onnxkiln_workers.exporters.bundle.words import words_of
from onnxkiln_workers.pipeline.quantize.metrics import Answer

# The numbers of a sample's classes, its one number, or the ids of its transcript's tokens.
Prediction = tuple[float, ...]
# One wrong sample in a hundred is a drop of 0.01, and not a hair more.
_DIGITS = 12


def predictions_of(head: Head, answers: Iterable[Answer]) -> list[Prediction]:
    """A generated transcript is not among a trial's answers."""
    match head:
        case "one class":
            return [(int(answer.argmax()),) for answer in answers]
        case "any classes":
            return [tuple(np.flatnonzero(answer > 0).tolist()) for answer in answers]
        case "yes or no":
            return [(int(answer.item() > 0),) for answer in answers]
        case "number":
            return [(answer.item(),) for answer in answers]
        case "frames":  # The blank is a special token, which decoding drops.
            return [tuple(top for top, _ in groupby(a.argmax(-1).tolist())) for a in answers]
    return []


def score(
    scoring: Scoring,
    truths: Sequence[Truth | None],
    before: Sequence[Prediction],
    after: Sequence[Prediction],
) -> list[ScoreResult]:
    labelled = [row for row in zip(truths, before, after, strict=True) if row[0] is not None]
    right, *both = zip(*labelled, strict=True)
    old, new = (_scores(scoring, right, predicted) for predicted in both)
    results, bound = [], scoring.max_drop
    for name in old:
        worse = new[name] - old[name] if name == "word_error_rate" else old[name] - new[name]
        drop = round(worse, _DIGITS) or 0.0
        result = ScoreResult(
            score=name,
            before=old[name],
            after=new[name],
            drop=drop,
            bound=bound,
            passed=bound is None or drop <= bound,
            count=len(right),
        )
        results.append(result)
    return results


def _scores(scoring: Scoring, right: Sequence[Any], found: Sequence[Any]) -> dict[Score, float]:
    if scoring.head == "number":
        return {"spearman": spearman(np.ravel(right), np.ravel(found))}
    if scoring.head in ("frames", "generated"):
        spell = Tokenizer.from_str(scoring.tokenizer).decode
        return {"word_error_rate": word_error_rate(right, [spell(list(ids)) for ids in found])}
    hits = sum(ours == theirs for ours, theirs in zip(found, right, strict=True))
    return {"accuracy": hits / len(right), "f1": macro_f1(right, found)}


def macro_f1(right: Sequence[Prediction], found: Sequence[Prediction]) -> float:
    """Over the classes that the labels have, so that it means the same before and after."""
    wanted, given = (Counter(each for row in rows for each in row) for rows in (right, found))
    hits = Counter(each for a, b in zip(right, found, strict=True) for each in {*a} & {*b})
    return sum(2 * hits[each] / (wanted[each] + given[each]) for each in wanted) / (
        len(wanted) or 1
    )


def spearman(right: np.ndarray, found: np.ndarray) -> float:
    """0 for a model that gives every sample the same number."""
    a, b = _centred_ranks(right), _centred_ranks(found)
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
    return (ties.cumsum() - (ties + len(values)) / 2)[places]


def word_error_rate(right: Sequence[str], found: Sequence[str]) -> float:
    """Of all clips together, so a long one counts for more."""
    pairs = [(words_of(a), words_of(b)) for a, b in zip(right, found, strict=True)]
    return sum(_edits(*pair) for pair in pairs) / sum(len(words) for words, _ in pairs)


def _edits(right: Sequence[str], found: Sequence[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(found) + 1))
    for number, word in enumerate(right, 1):
        above, row = row, [number]
        for place, other in enumerate(found):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]
