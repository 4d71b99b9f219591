"""What transformers 5 can load, read from its own Auto classes without importing it."""

import json
from functools import cache

from onnxkiln_workers.exporters.checkpoint.transformers5.environment import CATALOG, prepare

_FEATURES = "feature-extraction"
# For each task, the Auto classes that serve it, in order of preference. A multimodal model that
# generates is called with text alone.
_AUTO_CLASSES = {
    "audio-classification": ("AUDIO_CLASSIFICATION",),
    "audio-frame-classification": ("AUDIO_FRAME_CLASSIFICATION",),
    "audio-xvector": ("AUDIO_XVECTOR",),
    "automatic-speech-recognition": ("CTC", "SPEECH_SEQ_2_SEQ"),
    "depth-estimation": ("DEPTH_ESTIMATION",),
    _FEATURES: ("",),
    "fill-mask": ("MASKED_LM",),
    "image-classification": ("IMAGE_CLASSIFICATION",),
    "image-segmentation": ("IMAGE_SEGMENTATION", "UNIVERSAL_SEGMENTATION"),
    "image-to-image": ("IMAGE_TO_IMAGE",),
    "masked-im": ("MASKED_IMAGE_MODELING",),
    "multiple-choice": ("MULTIPLE_CHOICE",),
    "object-detection": ("OBJECT_DETECTION",),
    "question-answering": ("QUESTION_ANSWERING",),
    "semantic-segmentation": ("SEMANTIC_SEGMENTATION",),
    "text-classification": ("SEQUENCE_CLASSIFICATION",),
    "text-generation": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM"),
    "text2text-generation": ("SEQ_TO_SEQ_CAUSAL_LM",),
    "token-classification": ("TOKEN_CLASSIFICATION",),
    "zero-shot-image-classification": ("ZERO_SHOT_IMAGE_CLASSIFICATION",),
}


@cache
def classes_by_type() -> dict[str, dict[str, list[str]]]:
    """A model type -> a task -> the classes that serve it."""
    tables = json.loads((prepare() / CATALOG).read_bytes())
    found: dict[str, dict[str, list[str]]] = {}
    for task, kinds in _AUTO_CLASSES.items():
        for kind in kinds:
            table = tables[f"MODEL_FOR_{kind}_MAPPING_NAMES" if kind else "MODEL_MAPPING_NAMES"]
            for model_type, names in table.items():
                listed = found.setdefault(model_type, {}).setdefault(task, [])
                listed += [names] if isinstance(names, str) else names
    for classes in found.values():
        # `AutoModel` stands in for a type's only class, though that has a head.
        headed = [name for task, names in classes.items() if task != _FEATURES for name in names]
        if all("For" in name and name in headed for name in classes.get(_FEATURES, ())):
            classes.pop(_FEATURES, None)
    return found
