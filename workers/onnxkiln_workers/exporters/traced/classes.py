"""The class that loads a checkpoint under transformers 5, and the attention that it runs with."""

from typing import Any

import transformers
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from onnxkiln_workers.exporters.checkpoint.architectures import (
    FEATURES,
    architectures,
    declared_classes,
    own_classes,
)
from onnxkiln_workers.exporters.checkpoint.staging import Staged


def model_class(staged: Staged) -> Any:
    settings, task = staged.found.settings, staged.source.task
    if own := own_classes(settings, "traced"):
        return get_class_from_dynamic_module(own[task], staged.folder)
    offered = architectures("traced")[settings["model_type"]].classes
    saved = [name for name in declared_classes(settings) if hasattr(transformers, name)]
    names = [name for name in saved if name in offered[task]] + offered[task]
    if task == FEATURES:
        # No Auto class lists an encoder without its decoder, or a body with a projection.
        listed = {name for classes in offered.values() for name in classes}
        bodies = [n for n in saved if n not in listed and "Model" in n and "For" not in n]
        encoder = type(staged.config).__name__.removesuffix("Config") + "EncoderModel"
        if staged.found.stack and hasattr(transformers, encoder):
            bodies.insert(0, encoder)
        names = bodies + names
    return getattr(transformers, names[0])


def config_for(kind: type[PreTrainedModel], config: Any) -> Any:
    """A class for text alone takes the text's part of a multimodal config."""
    text = config.get_text_config()
    if text is config or kind.config_class is not type(text):
        return config
    text.architectures = config.architectures
    return text


def needs_eager(staged: Staged, further: tuple[str, ...]) -> bool:
    """SDPA gives no probabilities. Otherwise the model runs as it would for its user."""
    settings = staged.found.settings
    asked = settings.get("attn_implementation"), settings.get("_attn_implementation")
    return "attentions" in further or "eager" in asked
