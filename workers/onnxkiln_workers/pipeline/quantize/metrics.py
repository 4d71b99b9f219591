"""Read each sample's answer from a model's outputs, and measure it against the reference's."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnxkiln_workers.contract.accuracy import Metric
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.accuracy import Layout, Reading, Trial
from onnxkiln_workers.exporters.bundle.agreement import HUGE, Tensors

# One sample's answer: a row for each vector, or for each set of scores to choose from.
Answer = np.ndarray
# For each metric, its value for every sample or token.
Scores = dict[Metric, np.ndarray]
_TINY = 1e-30
# Neighbouring pixels say little more, and every sample's scores are kept.
_PIXELS_A_SIDE = 32
# Of logits at a time, so that they and their exponentials stay in the processor's cache.
_VALUES_AT_ONCE = 2**16
# A label ties with the best if fp32 gives it four fifths of the best's probability. A model whose
# scores all lie close would tie everywhere, so the gap is also at most a share of its usual lead.
_TIE_GAP, _TIE_SHARE = float(np.log(5 / 4)), 0.05


def answers(reading: Reading, trial: Trial, calls: Iterable[Tensors]) -> list[Answer]:
    """`calls` are the outputs of each call that the trial's case makes."""
    scored, decoding = trial.scored, trial.case.decoding
    if decoding is not None:
        assert scored is not None
        (name,) = reading.outputs
        logits = (outputs[name] for outputs in calls if name in outputs)
        parts = []
        for (start, end), each in zip(decoding.spans(), logits, strict=True):
            first = end - 1 if reading.layout == "last position" else start
            parts.append(_at_positions(each[:, first - end :], scored[:, first:end]))
        return [np.concatenate(row) if row[1:] else row[0] for row in zip(*parts, strict=True)]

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
    floats = {name: value for name, value in outputs.items() if value.dtype.kind == "f"}
    if not floats:
        raise KilnError(
            ErrorCode.UNSUPPORTED_TASK,
            "The model has no float output for the accuracy check to compare. Give it one, such "
            "as the scores behind its labels, or ask for fp32 without samples.",
        )
    if layout == "tensors":  # Each is an answer, so that many right ones do not hide a wrong one.
        return [_centred(value.reshape(1, -1)) for value in floats.values()]
    embeddings = [value for name, value in floats.items() if name.endswith("_embeds")]
    if layout == "rows":
        flat = [_centred(value.reshape(len(value), -1)) for value in floats.values()]
    elif "sentence_embedding" in outputs:
        return list(outputs["sentence_embedding"][:, None])
    elif len(embeddings) > 1:  # Each is an answer, so that a right text hides no wrong image.
        return [row.reshape(1, -1) for value in embeddings for row in value]
    elif not embeddings and np.ndim(floats.get("last_hidden_state", 0)) == 3:
        return _at_positions(floats["last_hidden_state"], scored)
    else:
        flat = [value.reshape(len(value), -1) for value in embeddings or floats.values()]
    # A row for each output; zeros at a row's end do not change its cosine.
    width = max(value.shape[1] for value in flat)
    return list(np.stack([np.pad(v, [(0, 0), (0, width - v.shape[1])]) for v in flat], 1))


def _centred(rows: np.ndarray) -> np.ndarray:
    """Scores, boxes and depths lie around an offset, which would keep any cosine near 1."""
    if rows.shape[1] <= 2:  # No more than a sign would be left.
        return rows
    rows = rows.astype(np.float64)
    usual = np.abs(rows) < HUGE
    return rows - rows.sum(1, keepdims=True, where=usual) / usual.sum(1, keepdims=True).clip(1)


def _at_positions(values: np.ndarray, scored: np.ndarray | None) -> list[Answer]:
    if scored is None:
        return list(values)
    if (frames := values.shape[1]) != scored.shape[1]:  # as a clip's samples become fewer frames
        scored = np.arange(frames) < np.maximum(np.floor(frames * scored.mean(1, keepdims=True)), 1)
    return [row[_index(real)] for row, real in zip(values, scored, strict=True)]


def _index(marks: np.ndarray) -> slice | np.ndarray:
    """A slice where one serves, as it copies nothing: a batch's logits can be a gigabyte."""
    at = np.flatnonzero(marks)
    return slice(at[0], at[-1] + 1) if len(at) and at[-1] - at[0] < len(at) else at


@dataclass(frozen=True)
class Judge:
    reading: Reading
    # What a change of a single score is a share of.
    score_range: float = 1.0
    # Logits that are closer than this in fp32 are a tie.
    tie_gap: float = 0.0

    @classmethod
    def of(cls, reading: Reading, expected: Iterable[Answer]) -> "Judge":
        """`expected` are the answers to all samples: one batch has too narrow a range."""
        if reading.kind != "labels":
            return cls(reading)
        judge, ends, leads = cls(reading), [], []
        for answer in expected:
            ends += [answer.min(), answer.max()]
            middle = np.median(answer, axis=-1, keepdims=True)
            leads.append((answer - middle if judge._chooses(answer) else abs(answer)).max(-1))
        lead = float(np.median(np.concatenate(leads)))
        gap = 0.0 if reading.labels == "scores" else min(_TIE_GAP, _TIE_SHARE * lead)
        return cls(reading, max(float(np.ptp(ends)), 1.0), gap)

    def ties(self, theirs: Answer) -> int:
        """How many of the reference's rows could as well have another label."""
        if self._chooses(theirs):
            return int(((self._behind(theirs) < self.tie_gap).sum(-1) > 1).sum())
        return int((np.abs(theirs) < self.tie_gap).any(-1).sum())

    def scores(
        self, found: Iterable[Answer], expected: Iterable[Answer], generated: bool
    ) -> Scores:
        """NaN wherever an answer is not finite."""
        parts = defaultdict(list)
        with np.errstate(all="ignore"):
            for ours, theirs in zip(found, expected, strict=True):
                for metric, values in self._scores(ours, theirs, generated).items():
                    parts[metric].append(values)
        return {metric: np.concatenate(values) for metric, values in parts.items()}

    def damage(self, ours: Answer, theirs: Answer) -> np.ndarray:
        """For each row, a smooth measure of the same, which tells small harms apart."""
        with np.errstate(all="ignore"):
            if self.reading.kind == "vectors":
                return 1 - _cosines(ours, theirs)
            if self.reading.kind == "labels":
                return np.square(ours - theirs).mean(-1)
            return _divergence(ours, theirs)

    def _scores(self, ours: Answer, theirs: Answer, generated: bool) -> Scores:
        if self.reading.kind == "vectors":
            cosine = _cosines(ours, theirs).mean(keepdims=True)
            return {"mean_cosine": cosine, "min_cosine": cosine}
        if self.reading.kind == "labels":
            agree, shifts = self._labels(ours, theirs)
            return {
                "label_agreement": agree,
                "agreement_beyond_ties": np.maximum(agree, self._is_tied(ours, theirs)),
                "probability_shift": shifts.max(-1),
            }
        agree = _same_choice(ours, theirs)
        scores: Scores = {"top_token_agreement": agree, "kl_divergence": _divergence(ours, theirs)}
        if generated:
            # Up to its first other choice, greedy decoding sees the same tokens.
            scores["text_agreement"] = agree.cumprod().mean(keepdims=True)
        return scores

    def _is_lone(self, theirs: Answer) -> bool:
        return self.reading.layout != "spans" and theirs.shape[-1] == 1

    def _chooses(self, theirs: Answer) -> bool:
        """One of several labels, and not a sign for each. A softmax over one label is always 1."""
        return self.reading.labels == "one" and not self._is_lone(theirs)

    @staticmethod
    def _behind(theirs: Answer) -> np.ndarray:
        return theirs.max(-1, keepdims=True) - theirs

    def _is_tied(self, ours: Answer, theirs: Answer) -> np.ndarray:
        """Whether our label is one that the reference finds about as good as its own."""
        if self._chooses(theirs):
            return self._behind(theirs)[np.arange(len(ours)), ours.argmax(-1)] < self.tie_gap
        return (((ours > 0) == (theirs > 0)) | (np.abs(theirs) < self.tie_gap)).all(-1)

    def _labels(self, ours: Answer, theirs: Answer) -> tuple[np.ndarray, np.ndarray]:
        if self._chooses(theirs):
            return _same_choice(ours, theirs), np.abs(_softmax(ours) - _softmax(theirs))
        shifts = np.abs(np.tanh(ours / 2) - np.tanh(theirs / 2)) / 2  # of the sigmoids
        if self._is_lone(theirs) or self.reading.labels == "scores":
            # Far from zero a sigmoid is flat, and would hide any change.
            shifts = np.maximum(shifts, np.abs(ours - theirs) / self.score_range)
        same = ((ours > 0) == (theirs > 0)).all(-1)
        return np.where(np.isfinite(ours).all(-1), same, np.nan), shifts


def _cosines(ours: Answer, theirs: Answer) -> np.ndarray:
    if ours.shape != theirs.shape:  # as when a threshold decides how many boxes there are
        return np.zeros(len(theirs))
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    # A NaN or a mask's infinity that the reference gives too is no difference.
    shared = (np.isnan(a) & np.isnan(b)) | (np.minimum(a, b) >= HUGE) | (np.maximum(a, b) <= -HUGE)
    a[shared] = b[shared] = 0
    norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return np.where((a == b).all(-1), 1.0, np.minimum((a * b).sum(-1) / (norms + _TINY), 1.0))


def _same_choice(ours: Answer, theirs: Answer) -> np.ndarray:
    return np.where(np.isfinite(ours.max(-1)), ours.argmax(-1) == theirs.argmax(-1), np.nan)


def _softmax(logits: Answer) -> np.ndarray:
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def _divergence(ours: Answer, theirs: Answer) -> np.ndarray:
    """KL(theirs || ours) of each row, in nats."""
    result, step = np.empty(len(ours)), -(-_VALUES_AT_ONCE // ours.shape[-1])
    for rows in (slice(start, start + step) for start in range(0, len(ours), step)):
        found, wanted = (each[rows] - each[rows].max(-1, keepdims=True) for each in (ours, theirs))
        shares = np.exp(wanted)
        gaps = np.subtract(wanted, found, out=wanted)
        gaps[shares == 0] = 0
        total, our_total = shares.sum(-1), np.exp(found, out=found).sum(-1)
        result[rows] = np.vecdot(shares, gaps) / total + np.log(our_total / total)
    return np.maximum(result, 0)
