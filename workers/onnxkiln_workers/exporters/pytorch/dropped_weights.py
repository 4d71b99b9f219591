"""Account for the weights of a checkpoint that reach no graph."""

from collections.abc import Collection

import transformers
from transformers import PreTrainedModel

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.architectures import (
    Architecture,
    architectures,
    installed_exporter,
)
from onnxkiln_workers.exporters.checkpoint.loading import is_own_class, leftovers_of
from onnxkiln_workers.exporters.pytorch.model import LoadedModel

# Older releases of transformers saved these constants.
_OLD_BUFFERS = (
    *("position_ids", "token_type_ids", "inv_freq", "masked_bias", "causal_mask", "_float_tensor"),
    *("attn.bias", "attention.bias", "num_batches_tracked", ".version"),
)
# What pre-training leaves behind, in a checkpoint whose class we cannot see.
_PRETRAINING_PARTS = {"pooler", "seq_relationship", "sop_classifier"}
# Its heads, which are excused only where the config names no class at all.
_PRETRAINING_HEADS = {"quantizer", "project_q", "project_hid"}
# Only over text: a speech model's `lm_head` is fine-tuned.
_LANGUAGE_HEADS = {
    *("lm_head", "lm_loss", "embed_out", "pred_layer", "predictions", "lm_predictions"),
    *("mask_predictions", "discriminator_predictions", "generator_predictions"),
    *("generator_lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector"),
}
_MOST_NAMED = 12


def account_for_weights(
    source: LoadedModel, reached: Collection[int], is_chosen: bool
) -> list[str]:
    """Returns notes, and raises if the model's user would miss one.

    `reached` are the addresses of the traced weights. The task `is_chosen` where the request or
    modules.json names it.
    """
    model, leftovers = source.model, leftovers_of(source.model)
    unloaded = [key for key in leftovers.unloaded if not key.endswith(_OLD_BUFFERS)]
    untraced = [
        name
        for name, weight in model.named_parameters()
        if weight.numel() and weight.data_ptr() not in reached and name not in leftovers.random
    ]
    if experts := [name for name in untraced if "experts" in name.split(".")]:
        raise KilnError(
            ErrorCode.EXPORT_FAILED,
            "The model picks its experts in Python, and the trace holds only those that its "
            f"dummy input chose. These reach no graph: {_listed(experts)}. The exporter cannot "
            "trace this configuration.",
        )
    heads = _heads(model, unloaded)
    if heads and not (is_chosen or _is_accounted_for(model, source.task)):
        cause = "The checkpoint's config.json names no class in architectures"
        if saved := model.config.architectures:
            cause = f"The checkpoint was saved as {saved[0]}, which cannot be exported"
        raise KilnError(
            ErrorCode.UNSUPPORTED_TASK,
            f"{cause}. As {type(model).__name__}, these weights would reach no graph: "
            f"{_listed(heads)}. Name the task that it was trained for; or, to do without those "
            f"weights, name the task {source.task}.",
        )
    if not unloaded and not untraced:
        return []
    return [
        "These weights of the checkpoint reach no graph, since the exported outputs do not depend "
        f"on them: {_listed([*unloaded, *untraced])}."
    ]


def _heads(model: PreTrainedModel, unloaded: list[str]) -> list[str]:
    """Those of the unloaded weights that may have been trained for a task."""
    saved = model.config.architectures or ()
    if any(hasattr(transformers, str(name)) for name in saved):
        return unloaded
    spare = set(_PRETRAINING_PARTS)
    if not saved:
        spare |= _PRETRAINING_HEADS
        if model.main_input_name == "input_ids":
            # Pre-training code also leaves tables among the embeddings, as DeBERTa's does.
            spare |= {*_LANGUAGE_HEADS, "embeddings"}
    return [key for key in unloaded if spare.isdisjoint(key.split("."))]


def _is_accounted_for(model: PreTrainedModel, task: str) -> bool:
    """Whether the saved class would not load them, or has them for training or another task."""
    saved = model.config.architectures or ()
    if is_own_class(model) or any(name.endswith("PreTraining") for name in saved):
        return True
    known = architectures(installed_exporter())
    classes = known.get(model.config.model_type, Architecture()).classes
    tasks = {own for own, names in classes.items() if {*names} & {*saved}}
    return bool(tasks) and task not in tasks  # The Hub's tag chose it.


def _listed(names: list[str]) -> str:
    """By their modules, and those by their parents, until the list is short."""
    depth = max(name.count(".") for name in names) + 1
    listed = sorted(names)
    while len(listed) > _MOST_NAMED and depth > 1:
        depth -= 1
        parts = [name.split(".") for name in names]
        listed = sorted({".".join(p[:depth] + ["*"] * (len(p) > depth)) for p in parts})
    more = len(listed) - _MOST_NAMED
    return ", ".join(listed[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
