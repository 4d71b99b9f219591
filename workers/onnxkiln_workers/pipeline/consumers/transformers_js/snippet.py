"""The model card's JavaScript. It leaves the loaded pipeline in `pipe`."""

import numpy as np

from onnxkiln_workers.exporters.bundle.agreement import BOUND, compare
from onnxkiln_workers.exporters.bundle.folder import Bundle
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model

_TEXTS = 'const texts = ["The kiln was lit at dawn.", "Clay dries."];'
_IMAGE = (
    "const pixels = new Uint8ClampedArray(224 * 224 * 3).map((_, i) => i % 251);\n"
    "const image = new RawImage(pixels, 224, 224, 3); // or a path, or a URL"
)
_AUDIO = (
    "const rate = pipe.processor.feature_extractor.config.sampling_rate;\n"
    "const audio = new Float32Array(rate).map((_, i) => Math.sin(i / 9) / 2); // a second, in mono"
)
_LABELS = '["a bowl", "a kiln"]'
_LIMIT = "{ max_new_tokens: 12 }"
# By the pipeline: the lines that make its input, and its arguments.
_CALLS = {
    "feature-extraction": (_TEXTS, "texts"),
    "text-classification": (_TEXTS, "texts"),
    "token-classification": (_TEXTS, "texts"),
    "text2text-generation": (_TEXTS, f"texts, {_LIMIT}"),
    "text-generation": ('const prompt = "The kiln was lit at dawn, and";', f"prompt, {_LIMIT}"),
    "fill-mask": ("const text = `The kiln was ${pipe.tokenizer.mask_token} at dawn.`;", "text"),
    "question-answering": (
        'const context = "The kiln was lit at dawn.";',
        '"When was it lit?", context',
    ),
    "audio-classification": (_AUDIO, "audio"),
    "automatic-speech-recognition": (_AUDIO, "audio"),
    "image-to-text": (_IMAGE, f"image, {_LIMIT}"),
    "zero-shot-image-classification": (_IMAGE, f"image, {_LABELS}"),
    "zero-shot-object-detection": (_IMAGE, f"image, {_LABELS}"),
}
_CHAT = 'const prompt = [{ role: "user", content: "When is a kiln lit?" }];'
_OWN_POOLING = f"""{_TEXTS}
// The pipeline's own pooling is not this model's, which is in the graph.
const inputs = pipe.tokenizer(texts, {{ padding: true, truncation: true }});
const output = (await pipe.model.forward(inputs)).sentence_embedding;"""
_ONE_SCORE = f"""{_TEXTS}
// The pipeline would turn a lone score into 1, and takes no pairs.
const questions = texts.map(() => "When was it lit?");
const inputs = pipe.tokenizer(questions, {{ text_pair: texts, padding: true, truncation: true }});
const output = (await pipe.model(inputs)).logits;"""


def pipeline_of(model: Model) -> str:
    if model.task == "feature-extraction" and "image" in model.reads:
        is_paired = "text" in model.reads
        return "zero-shot-image-classification" if is_paired else "image-feature-extraction"
    return "image-segmentation" if model.task == "semantic-segmentation" else model.task


def snippet_for(model: Model, pooling: str | None) -> str:
    body = _body(model, pooling)
    names = "pipeline, RawImage" if "RawImage" in body else "pipeline"
    return f"""import {{ {names} }} from "@huggingface/transformers";

const folder = "."; // the artifact
const pipe = await pipeline("{pipeline_of(model)}", folder);

{body}
console.log(output);
"""


def embeds_sentences(model: Model) -> bool:
    return model.reads == {"text"} and "sentence_embedding" in model.manifest.graphs[0].outputs


def pooling_of(model: Model, bundle: Bundle) -> str | None:
    """The pipeline's options that give the source's `sentence_embedding`, if any do."""
    if not embeds_sentences(model) or model.tokenizer is None:
        return None
    for reference in map(bundle.reference, model.manifest.cases):
        outputs = reference.calls[0][1]
        tokens, wanted = (outputs[n].expected for n in ("last_hidden_state", "sentence_embedding"))
        if tokens and wanted and tokens.shape[0] == 1 and 1 < tokens.shape[1] == len(tokens.rows):
            break
    else:
        return None
    pooled = {"mean": tokens.values.mean(0, keepdims=True)}
    if model.tokenizer.settings["padding_side"] == "right":  # It takes the first position.
        pooled["cls"] = tokens.values[:1]
    for name, vector in pooled.items():
        for option, scale in (("", 1), (", normalize: true", np.linalg.norm(vector))):
            error = compare(vector / scale, wanted).error
            if error is not None and error <= BOUND:
                return f'{{ pooling: "{name}"{option} }}'
    return None


def _body(model: Model, pooling: str | None) -> str:
    task = pipeline_of(model)
    inputs, arguments = _CALLS.get(task, (_IMAGE, "image"))
    if pooling:
        arguments += f", {pooling}"
    elif embeds_sentences(model):
        return _OWN_POOLING
    elif task == "text-classification" and len(model.config.get("id2label") or ()) == 1:
        return _ONE_SCORE
    elif task == "text-generation" and model.tokenizer and model.tokenizer.chats:
        inputs = _CHAT
    return f"{inputs}\nconst output = await pipe({arguments});"
