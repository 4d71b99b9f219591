"""Which metrics judge which task, and the bounds that hold unless a request sets others."""

from typing import Literal

from onnxkiln_workers.contract.accuracy import Bounds, Metric, RequestedPrecision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.inputs.signature import form_of
from onnxkiln_workers.exporters.inputs.source_model import Subject

Answer = Literal["vectors", "labels", "tokens", "text"]

# The first of each is the main one.
_METRICS: dict[Answer, tuple[Metric, ...]] = {
    "vectors": ("mean_cosine", "min_cosine"),
    "labels": ("label_agreement", "probability_shift"),
    "tokens": ("top_token_agreement", "kl_divergence"),
    "text": ("top_token_agreement", "kl_divergence", "text_agreement"),
}
_LABELLING_TASKS = {
    "audio-classification",
    "audio-frame-classification",
    "automatic-speech-recognition",  # without a decoder: a label for each frame
    "image-classification",
    "question-answering",
    "semantic-segmentation",
    "text-classification",
    "token-classification",
}
# For 16 bits and more, for 8 and for 4. Each is about what a careful conversion of a small model
# reaches, and well above what a careless one does.
DEFAULTS: dict[Metric, tuple[float, float, float]] = {
    "mean_cosine": (0.9995, 0.995, 0.98),
    "min_cosine": (0.995, 0.98, 0.93),
    "label_agreement": (0.99, 0.99, 0.95),
    "probability_shift": (0.005, 0.02, 0.06),
    "top_token_agreement": (0.98, 0.94, 0.85),
    "kl_divergence": (0.002, 0.015, 0.15),
    "text_agreement": (0.7, 0.35, 0.1),
}
_COLUMN: dict[RequestedPrecision, int] = {"fp32": 0, "fp16": 0, "int8": 1, "auto": 1, "int4": 2}


def answer_of(subject: Subject) -> Answer:
    if form_of(subject).decoder:
        return "text"
    if subject.task == "fill-mask":
        return "tokens"
    return "labels" if subject.task in _LABELLING_TASKS else "vectors"


def bounds_for(subject: Subject, precision: RequestedPrecision, requested: Bounds | None) -> Bounds:
    metrics = _METRICS[answer_of(subject)]
    for metric in requested or ():
        if metric not in metrics:
            raise KilnError(
                ErrorCode.INVALID_VALUE,
                f"{metric} does not judge a {subject.task} model. Set a bound on one of: "
                f"{', '.join(metrics)}.",
            )
    return {metric: DEFAULTS[metric][_COLUMN[precision]] for metric in metrics} | (requested or {})
