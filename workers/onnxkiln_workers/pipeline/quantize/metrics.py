"""Read each sample's answer from a model's outputs, and measure it against the reference's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln_workers.contract.accuracy import Metric
from onnxkiln_workers.exporters.bundle.accuracy import Layout, Reading, Trial
from onnxkiln_workers.exporters.bundle.agreement import Tensors

# One sample's answer: a row for each vector, or for each set of scores to choose from.
Answer = np.ndarray
# For each metric, its value for every sample or token.
Scores = dict[Metric, np.ndarray]
_TINY = 1e-30
# Neighbouring pixels say little more, and every sample's scores stay in memory.
_PIXELS_A_SIDE = 32


def answers(reading: Reading, trial: Trial, calls: Iterable[Tensors]) -> list[Answer]:
    """`calls` are the outputs of each call that the trial's case makes."""
    scored, decoding = trial.scored, trial.case.decoding
    if decoding is not None:
        assert scored is not None
        (name,) = reading.outputs
        logits = [outputs[name] for outputs in calls if name in outputs]
        if reading.layout == "last position":
            logits = [each[:, -1:] for each in logits]
            scored = scored[:, np.array(decoding.ends) - 1]
        return [row[real] for row, real in zip(np.concatenate(logits, 1), scored, strict=True)]

    (outputs,) = calls
    if reading.kind == "vectors":
        return _vectors(reading.layout, outputs, scored)
    if reading.layout == "spans":
        assert scored is not None
        spans = np.stack([outputs[name] for name in reading.outputs], 1)
        return [row[:, real] for row, real in zip(spans, scored, strict=True)]
    scores = outputs[reading.outputs[0]]
    if reading.layout == "pixels":
        stride = -(-max(scores.shape[2:]) // _PIXELS_A_SIDE)
        return [each[:, ::stride, ::stride].reshape(len(each), -1).T for each in scores]
    return list(scores[:, None]) if reading.layout == "pooled" else _at_positions(scores, scored)


def _vectors(layout: Layout, outputs: Tensors, scored: np.ndarray | None) -> list[Answer]:
    floats = {n: v for n, v in outputs.items() if np.asarray(v).dtype.kind == "f" and np.size(v)}
    embeddings = [value for name, value in floats.items() if name.endswith("_embeds")]
    if layout != "embeddings":
        # Scores, boxes and depths lie around an offset, which would keep any cosine near 1.
        flat = [_centred(v.reshape(len(v) if layout == "rows" else 1, -1)) for v in floats.values()]
    elif "sentence_embedding" in outputs:
        return list(outputs["sentence_embedding"][:, None])
    elif not embeddings and np.ndim(floats.get("last_hidden_state", 0)) == 3:
        return _at_positions(floats["last_hidden_state"], scored)
    else:
        flat = [value.reshape(len(value), -1) for value in embeddings or floats.values()]
    # A row for each output; zeros at a row's end do not change its cosine.
    width = max(value.shape[1] for value in flat)
    return list(np.stack([np.pad(v, [(0, 0), (0, width - v.shape[1])]) for v in flat], 1))


def _centred(rows: np.ndarray) -> np.ndarray:
    """Of one or two values, no more than a sign would be left."""
    return rows - rows.mean(1, keepdims=True) if rows.shape[1] > 2 else rows


def _at_positions(values: np.ndarray, scored: np.ndarray | None) -> list[Answer]:
    if scored is None:
        return list(values)
    if (frames := values.shape[1]) != scored.shape[1]:  # as a clip's samples become fewer frames
        scored = np.arange(frames) < np.maximum(np.floor(frames * scored.mean(1, keepdims=True)), 1)
    return [row[real] for row, real in zip(values, scored, strict=True)]


@dataclass(frozen=True)
class Judge:
    reading: Reading
    # What a change of a single score is a share of.
    score_range: float = 1.0

    @classmethod
    def of(cls, reading: Reading, expected: Sequence[Answer]) -> "Judge":
        """`expected` are the answers to all samples: one batch has too narrow a range."""
        if reading.kind != "labels":
            return cls(reading)
        lowest, highest = min(each.min() for each in expected), max(each.max() for each in expected)
        return cls(reading, max(float(highest - lowest), 1.0))

    def scores(
        self, found: Sequence[Answer], expected: Sequence[Answer], generated: bool
    ) -> Scores:
        """NaN wherever an answer is not finite."""
        kind, pairs = self.reading.kind, list(zip(found, expected, strict=True))
        with np.errstate(all="ignore"):
            if kind == "vectors":
                cosines = np.array([_cosines(*pair).mean() for pair in pairs])
                return {"mean_cosine": cosines, "min_cosine": cosines}
            if kind == "labels":
                return self._labels(pairs)
            agree = [_same_choice(*pair) for pair in pairs]
            scores: Scores = {
                "top_token_agreement": np.concatenate(agree),
                "kl_divergence": np.concatenate([_divergence(*pair) for pair in pairs]),
            }
            if generated:
                # Up to its first other choice, greedy decoding sees the same tokens.
                scores["text_agreement"] = np.array([row.cumprod().mean() for row in agree])
            return scores

    def damage(self, found: Sequence[Answer], expected: Sequence[Answer]) -> float:
        """A smooth measure of the same, which tells small harms apart on a few samples."""
        kind, pairs = self.reading.kind, zip(found, expected, strict=True)
        with np.errstate(all="ignore"):
            if kind == "vectors":
                harms = [1 - _cosines(*pair) for pair in pairs]
            elif kind == "labels":
                harms = [np.square(ours - theirs).mean(-1) for ours, theirs in pairs]
            else:
                harms = [_divergence(*pair) for pair in pairs]
        harm = float(np.concatenate(harms).mean())
        return max(harm, 0.0) if np.isfinite(harm) else np.inf

    def _labels(self, pairs: list[tuple[Answer, Answer]]) -> Scores:
        # A softmax over one label is always 1.
        is_lone = self.reading.layout != "spans" and pairs[0][1].shape[-1] == 1
        is_score = is_lone or self.reading.labels == "scores"
        if is_score or self.reading.labels == "any":
            ours, theirs = (np.concatenate(side) for side in zip(*pairs, strict=True))
            shifts = np.abs(np.tanh(ours / 2) - np.tanh(theirs / 2)) / 2  # of the sigmoids
            if is_score:  # Far from zero a sigmoid is flat, and would hide any change.
                shifts = np.maximum(shifts, np.abs(ours - theirs) / self.score_range)
            same = ((ours > 0) == (theirs > 0)).all(-1)
            agree = np.where(np.isfinite(ours).all(-1), same, np.nan)
            return {"label_agreement": agree, "probability_shift": shifts.max(-1)}
        shifts = [np.abs(np.exp(_logs(ours)) - np.exp(_logs(theirs))) for ours, theirs in pairs]
        return {
            "label_agreement": np.concatenate([_same_choice(*pair) for pair in pairs]),
            "probability_shift": np.concatenate([shift.max(-1) for shift in shifts]),
        }


def _cosines(ours: Answer, theirs: Answer) -> np.ndarray:
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return np.where((a == b).all(-1), 1.0, np.minimum((a * b).sum(-1) / (norms + _TINY), 1.0))


def _same_choice(ours: Answer, theirs: Answer) -> np.ndarray:
    return np.where(np.isfinite(ours.max(-1)), ours.argmax(-1) == theirs.argmax(-1), np.nan)


def _logs(logits: Answer) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _divergence(ours: Answer, theirs: Answer) -> np.ndarray:
    """KL(theirs || ours) of each row, in nats."""
    wanted = _logs(theirs)
    shares = np.exp(wanted)
    return np.maximum((shares * (wanted - _logs(ours))).sum(-1, where=shares > 0), 0)
