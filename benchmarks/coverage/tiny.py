"""Save tiny random checkpoints. It runs under transformers 5: `... FOLDER TYPE[:TASK] ...`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto

from benchmarks.coverage.shrink import shrunk
from onnxkiln_workers.exporters.checkpoint.loading import quiet
from onnxkiln_workers.exporters.checkpoint.transformers5.catalog import classes_by_type
from onnxkiln_workers.exporters.traced.classes import config_for

# A type is saved for the first of these that it serves, or else for its first.
TASKS = (
    *("text2text-generation", "automatic-speech-recognition", "fill-mask", "text-generation"),
    *("image-classification", "feature-extraction"),
)
MAX_PARAMETERS = 60_000_000


@quiet()
def save_tiny(model_type: str, folder: Path, task: str = "", **changes: Any) -> None:
    classes = classes_by_type()[model_type]
    task = task or next((task for task in TASKS if task in classes), next(iter(classes)))
    usual = transformers.CONFIG_MAPPING[model_type]()
    kinds = [getattr(transformers, name) for name in classes[task]]
    # A multimodal type also has a class for its text alone, which saves another type.
    kind = next((kind for kind in kinds if kind.config_class is type(usual)), kinds[0])
    try:
        model = _model(kind, usual, shrunk(usual.to_dict()) | changes)
    except Exception:
        model = _model(kind, usual, shrunk(usual.to_dict(), whole_heads=True) | changes)
    model.save_pretrained(folder)
    _save_processor(model, folder)


@torch.no_grad()
def _model(kind: Any, usual: Any, settings: dict[str, Any]) -> Any:
    config = config_for(kind, type(usual).from_dict(settings))
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{count:,} parameters remain")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    _enliven(model)
    is_text = kind.__name__.endswith(("LM", "TextModel"))
    if is_text or (
        model.can_generate()
        and kind.main_input_name == "input_ids"
        and not config.is_encoder_decoder
    ):
        model(input_ids=torch.arange(5, 21)[None])  # The rule may make a config that cannot run.
    return model


def _enliven(model: torch.nn.Module) -> None:
    """At transformers' own scale attention is nearly uniform, which hides wrong positions."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 or (weight.ndim == 3 and "experts" in name):
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif weight.ndim == 1 and weight.is_floating_point():
            weight += 0.1 * torch.randn_like(weight)


def _save_processor(model: Any, folder: Path) -> None:
    """The type's usual one, if the model takes what it makes."""
    kind = model.config.model_type
    with suppress(Exception), torch.no_grad():
        if name := feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES.get(kind):
            processor = getattr(transformers, name)()
            sound = np.zeros(processor.sampling_rate, np.float32)
            inputs = processor(sound, sampling_rate=processor.sampling_rate, return_tensors="pt")
        else:
            name = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[kind]["pil"]
            processor = getattr(transformers, name)()
            inputs = processor(images=np.zeros((64, 64, 3), np.uint8), return_tensors="pt")
        reader = model.get_encoder() if model.config.is_encoder_decoder else model
        getattr(reader, "get_image_features", reader)(**inputs)
        processor.save_pretrained(folder)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for argument in sys.argv[2:]:
        named, _, task = argument.partition(":")
        save_tiny(named, Path(sys.argv[1], argument.replace(":", "-")), task)
