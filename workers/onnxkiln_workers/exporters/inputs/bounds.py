"""Which metrics judge which task, and the bounds that hold unless a request sets others."""

from onnxkiln_workers.contract.accuracy import Bounds, Metric, RequestedPrecision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.bundle.accuracy import AnswerKind, Layout, Reading
from onnxkiln_workers.exporters.inputs.signature import EMBEDDING_TASKS, signature_of
from onnxkiln_workers.exporters.inputs.source_model import SourceModel

# The first of each is the main one.
_METRICS: dict[AnswerKind, tuple[Metric, ...]] = {
    "vectors": ("mean_cosine", "min_cosine"),
    "labels": ("label_agreement", "agreement_beyond_ties", "probability_shift"),
    "tokens": ("top_token_agreement", "kl_divergence"),
    "text": ("top_token_agreement", "kl_divergence", "text_agreement"),
}
_LABELLING_TASKS: dict[str, Layout] = {
    "audio-classification": "pooled",
    "audio-frame-classification": "positions",
    "automatic-speech-recognition": "positions",  # without a decoder: a label for each frame
    "image-classification": "pooled",
    "question-answering": "spans",
    "semantic-segmentation": "pixels",
    "text-classification": "pooled",
    "token-classification": "positions",
}
# For 16 bits and more, for 8 and for 4. Each is about what a careful conversion of a small model
# reaches, and well above what a careless one does.
DEFAULTS: dict[Metric, tuple[float, float, float]] = {
    "mean_cosine": (0.9995, 0.995, 0.98),
    "min_cosine": (0.995, 0.98, 0.93),
    "label_agreement": (0.99, 0.99, 0.95),
    "agreement_beyond_ties": (0.99, 0.99, 0.95),
    "probability_shift": (0.005, 0.02, 0.06),
    "top_token_agreement": (0.98, 0.94, 0.85),
    "kl_divergence": (0.002, 0.015, 0.15),
    "text_agreement": (0.7, 0.35, 0.1),
}
_COLUMN: dict[RequestedPrecision, int] = {"fp32": 0, "fp16": 0, "int8": 1, "auto": 1, "int4": 2}


def reading_of(source: SourceModel) -> Reading:
    if signature_of(source).decoder:
        return Reading("text", "last position" if source.last_logits else "positions", ("logits",))
    if source.task == "fill-mask":
        return Reading("tokens", "positions", ("logits",))
    if (layout := _LABELLING_TASKS.get(source.task)) is None:
        return Reading("vectors", "embeddings" if source.task in EMBEDDING_TASKS else "rows")
    outputs = ("start_logits", "end_logits") if layout == "spans" else ("logits",)
    problem = source.config.problem_type if layout == "pooled" else None
    if problem in ("regression", "multi_label_classification"):
        return Reading("labels", layout, outputs, "scores" if problem == "regression" else "any")
    return Reading("labels", layout, outputs)


def bounds_for(
    source: SourceModel, precision: RequestedPrecision, requested: Bounds | None
) -> Bounds:
    """Of the metrics alone."""
    requested = {name: most for name, most in (requested or {}).items() if name != "max_score_drop"}
    return bounds_of(reading_of(source).kind, f"a {source.task} model", precision, requested)


def bounds_of(
    kind: AnswerKind, model: str, precision: RequestedPrecision, requested: Bounds | None
) -> Bounds:
    """`model` describes it in a refusal."""
    metrics = _METRICS[kind]
    for metric in requested or ():
        if metric not in metrics:
            raise KilnError(
                ErrorCode.INVALID_VALUE,
                f"{metric} does not judge {model}. Set a bound on one of: {', '.join(metrics)}.",
            )
    defaults: Bounds = {metric: DEFAULTS[metric][_COLUMN[precision]] for metric in metrics}
    named = requested or {}
    # By default one of the two judges. A named bound on the plain share is taken at its word.
    excuses_ties = _COLUMN[precision] > 0 or "agreement_beyond_ties" in named
    is_plain = "label_agreement" in named or not excuses_ties
    defaults.pop("agreement_beyond_ties" if is_plain else "label_agreement", None)
    bounds = defaults | named
    return {metric: bounds[metric] for metric in metrics if metric in bounds}
