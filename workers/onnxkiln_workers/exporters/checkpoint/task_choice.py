"""Infer a model's task, or check the one that a request names, from its config alone."""

from contextlib import suppress
from typing import Any

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.task_names import canonical_task
from onnxkiln_workers.exporters.checkpoint.architectures import (
    FEATURES,
    Architecture,
    declared_classes,
)
from onnxkiln_workers.exporters.checkpoint.repository import Repository

# These heads exist only in a checkpoint trained for them. Several share the name `classifier`, so
# the weights alone cannot tell a sentence's classifier from a token's.
_FINE_TUNED = {
    "audio-classification",
    "audio-frame-classification",
    "image-classification",
    "multiple-choice",
    "question-answering",
    "text-classification",
    "token-classification",
}
# Models for features are often saved with the head that they were pre-trained with.
_PRETRAINING = {"fill-mask", "masked-im", "text-generation", "text2text-generation"}


def choose_task(
    repository: Repository,
    architecture: Architecture,
    settings: dict[str, Any],
    requested: str | None,
    embeds_sentences: bool,
) -> str:
    model_type, saved_as = settings["model_type"], declared_classes(settings)
    offered = sorted({task.removesuffix("-with-past") for task in architecture.tasks})
    has_encoder = settings.get("is_encoder_decoder", architecture.is_encoder_decoder)
    if has_encoder and "text-generation" in offered and len(offered) > 1:
        offered.remove("text-generation")  # It would export the decoder without its encoder.
    trained_for = [task for task, names in architecture.classes.items() if {*names} & {*saved_as}]
    if FEATURES in trained_for or any(name.endswith("EncoderModel") for name in saved_as):
        trained_for.insert(0, FEATURES)
    tagged = None
    with suppress(KilnError):
        tagged = canonical_task(repository.pipeline_tag or "")

    if requested:
        task = canonical_task(requested)
    elif embeds_sentences:
        task = FEATURES
    else:
        task = _infer(offered, trained_for, tagged)
    if task not in offered:
        raise KilnError(
            ErrorCode.UNSUPPORTED_TASK,
            f"{repository.name} ({model_type}) cannot be exported for {task}. Name one of "
            f"these tasks: {', '.join(offered)}.",
        )
    if task in _FINE_TUNED and trained_for and task not in (*trained_for, tagged):
        raise missing_head(repository.name, task, f"it was saved as {', '.join(saved_as)}")
    return task


def missing_head(name: str, task: str, evidence: str) -> KilnError:
    return KilnError(
        ErrorCode.MISSING_HEAD,
        f"{name} has no trained head for {task} ({evidence}), so its outputs would be random. "
        "Name a checkpoint fine-tuned for that task, or a task that this one was trained for.",
    )


def _infer(offered: list[str], trained_for: list[str], tagged: str | None) -> str:
    """The saved class decides; the Hub's tag, which anyone may have typed, settles the rest."""
    spares_the_head = tagged == FEATURES and not _PRETRAINING.isdisjoint(trained_for)
    if tagged in offered and (tagged in trained_for or spares_the_head or not trained_for):
        return str(tagged)
    if trained_for:
        return next((task for task in trained_for if task in offered), trained_for[0])
    return next((t for t in ("text2text-generation", FEATURES) if t in offered), offered[0])
