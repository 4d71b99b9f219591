"""The names that the Hub and Optimum give to tasks, and the one name that we use for each."""

import re
from difflib import get_close_matches

from onnxkiln_workers.contract.errors import ErrorCode, KilnError

# Optimum's tasks for transformers models, written out so that a request is checked without
# importing it. A test holds this list to Optimum's.
TASKS = (
    "audio-classification",
    "audio-frame-classification",
    "audio-xvector",
    "automatic-speech-recognition",
    "depth-estimation",
    "feature-extraction",
    "fill-mask",
    "image-classification",
    "image-segmentation",
    "image-to-image",
    "image-to-text",
    "keypoint-detection",
    "masked-im",
    "multiple-choice",
    "object-detection",
    "question-answering",
    "reinforcement-learning",
    "semantic-segmentation",
    "text-classification",
    "text-generation",
    "text-to-audio",
    "text2text-generation",
    "time-series-forecasting",
    "token-classification",
    "zero-shot-image-classification",
    "zero-shot-object-detection",
)

SYNONYMS = {
    "audio-ctc": "automatic-speech-recognition",
    "causal-lm": "text-generation",
    "conversational": "text-generation",
    "default": "feature-extraction",
    "document-question-answering": "image-to-text",
    "image-feature-extraction": "feature-extraction",
    "image-text-to-text": "image-to-text",
    "mask-generation": "feature-extraction",
    "masked-lm": "fill-mask",
    "ner": "token-classification",
    "pretraining": "feature-extraction",
    "sentence-similarity": "feature-extraction",
    "sentiment-analysis": "text-classification",
    "seq2seq-lm": "text2text-generation",
    "sequence-classification": "text-classification",
    "speech2seq-lm": "automatic-speech-recognition",
    "summarization": "text2text-generation",
    "text-ranking": "text-classification",
    "text-to-speech": "text-to-audio",
    "translation": "text2text-generation",
    "vision2seq-lm": "image-to-text",
    "visual-question-answering": "image-to-text",
    "vqa": "image-to-text",
    "zero-shot-classification": "text-classification",
}


def canonical_task(name: str) -> str:
    """Optimum's name for the task, without `-with-past`: generation always gets its cache."""
    key = re.sub(r"[\s_]+", "-", name.strip().lower()).removesuffix("-with-past")
    key = re.sub(r"^translation-\w+-to-\w+$", "translation", key)
    task = SYNONYMS.get(key, key)
    if task in TASKS:
        return task
    close = get_close_matches(key, [*TASKS, *SYNONYMS], n=1, cutoff=0.85)
    advice = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(TASKS)}."
    raise KilnError(
        ErrorCode.UNSUPPORTED_TASK,
        f"The task {name[:80]!r} cannot be exported. {advice} "
        "Leave the task out to have it inferred from the model.",
    )
