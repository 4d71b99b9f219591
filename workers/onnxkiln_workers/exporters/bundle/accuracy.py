"""The samples as inputs, and all else that the accuracy check needs to know of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnxkiln_workers.contract.accuracy import Bounds
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.stored import Array

# What a model's answer is, which decides the metrics. `tokens` fill gaps; `text` is generated.
AnswerKind = Literal["vectors", "labels", "tokens", "text"]
# Where a sample's answer lies in the outputs.
Layout = Literal[
    "positions",  # (batch, positions, choices), from each of a decoder's calls too
    "last position",  # of each of a decoder's calls
    "pooled",  # (batch, choices)
    "spans",  # two outputs of (batch, positions): where a span starts, and where it ends
    "pixels",  # (batch, choices, height, width)
    "embeddings",  # the most finished vectors among the outputs
    "rows",  # every float output, with the batch on its first axis
    "tensors",  # every float output, whole: a trial is one sample, and no axis has a meaning
]


@dataclass(frozen=True)
class Reading:
    """How to read answers from a model's outputs. The default suits any graph."""

    kind: AnswerKind = "vectors"
    layout: Layout = "tensors"
    # The outputs with the choices' scores. Vectors need none named.
    outputs: tuple[str, ...] = ()
    # What a sample has: one of the labels, any of them, or a score for each.
    labels: Literal["one", "any", "scores"] = "one"


# A sample's right answer: the numbers of its classes, the one number that it should get, or words.
Truth = tuple[float, ...] | str
# How a model gives its answer.
Head = Literal[
    "one class",  # the highest logit
    "any classes",  # those whose logits are above 0
    "yes or no",  # a lone logit's sign
    "number",
    "frames",  # CTC: the top token of each
    "generated",
]


@dataclass(frozen=True)
class Scoring:
    """How answers are held to the samples' labels."""

    head: Head
    origin: str  # of the labels, in words
    max_drop: float | None = None
    # For speech: what turns token ids into text, as `tokenizers` saves it.
    tokenizer: str = ""
    max_tokens: int = 0  # of a generated transcript, with its prompt


@dataclass(frozen=True)
class Trial:
    """A batch of samples."""

    case: Case
    # (rows, positions of the input); None where all of every output counts.
    scored: Array | None = None
    # Whether the scored tokens are the fp32 model's own continuation.
    is_generated: bool = False
    # For each row, or None where it has no label. Only one way of running a sample is scored.
    truths: tuple[Truth | None, ...] = ()

    def in_calls(self, ends: Sequence[int]) -> "Trial":
        """The same tokens, given to the decoder in calls that end here; negative from the end."""
        if (decoding := self.case.decoding) is None:
            return self
        length = decoding.ids.shape[1]
        stops = {end if end > 0 else length + end for end in ends}
        cut = replace(decoding, ends=(*sorted(stops & set(range(1, length))), length))
        return replace(self, case=replace(self.case, decoding=cut))


@dataclass(frozen=True)
class AccuracySet:
    reading: Reading
    bounds: Bounds
    # The judged samples, once for each way to run them. A metric is the worst over the ways.
    ways: list[list[Trial]]
    # Other samples, without padding. Empty where only fp32 is judged.
    calibration: list[Case]
    # A few of the calibration's samples, which are run for each layer to find the sensitive ones.
    probe: list[Trial]
    judged_samples: int
    calibration_samples: int
    source: Literal["built-in", "request"]
    # `causal`: one graph that continues its input; `cross`: a decoder that reads an encoder.
    decoder: Literal["causal", "cross"] | None = None
    notes: tuple[str, ...] = ()
    scoring: Scoring | None = None
    calibration_built_in: int = 0  # that joined the request's
