"""The model card's snippet through the artifact's own loader. It holds no text of the model's.

It leaves `model`, `inputs` and `tokens`, and `tokenizer` where it uses one.
"""

from copy import deepcopy

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.generation import LOADER, QUESTION, SENTENCE
from onnxkiln_workers.exporters.inputs.media import audio_inputs, has_fixed_window, image_inputs
from onnxkiln_workers.exporters.inputs.signature import (
    MODALITIES,
    Signature,
    part_config,
    signature_of,
)
from onnxkiln_workers.exporters.inputs.snippets import FOLDER
from onnxkiln_workers.exporters.inputs.source_model import SourceModel
from onnxkiln_workers.exporters.inputs.text import Part, token_ids, vocabulary_of
from onnxkiln_workers.pipeline.runtime.sessions import CUDA

NEW_TOKENS = 12
# The most tokens in a snippet's own list of ids.
MAX_IDS = 8
SENTENCES = {"causal": SENTENCE, "cross": "The kiln was lit at dawn."}


def generation_snippet(source: SourceModel, provider: Provider = "cpu") -> str:
    signature = signature_of(source)
    reads = "text" if signature.decoder == "causal" else MODALITIES.get(source.main_input)
    on = f', providers=["{CUDA}"]' if provider == "cuda" else ""
    body = _text_inputs(source, signature) if reads == "text" else _media_inputs(source, reads)
    is_tokenized = any(line.startswith("inputs = tokenizer") for line in body)
    worded = is_tokenized if reads == "text" else source.tokenizer is not None
    count = new_tokens(signature)
    body.append(f"tokens = model.generate(**inputs, max_new_tokens={count}, do_sample=False)")
    body.append(printed_text(signature, body) if worded else "print(tokens[0])")

    code = "\n".join(body)
    classes = {"tokenizer": "AutoTokenizer"} if worded else {}
    if "processor(" in code:
        classes["processor"] = "AutoImageProcessor" if reads == "image" else "AutoFeatureExtractor"
    imports = [
        *(["import numpy as np"] if "np." in code else []),
        *(["from PIL import Image"] if "Image." in code else []),
        *([f"from transformers import {', '.join(sorted(classes.values()))}"] if classes else []),
    ]
    setup = [
        FOLDER,
        f'load = runpy.run_path(f"{{folder}}/{LOADER}")["load"]  # or import that file',
        f"model = load(folder{on})",
        *(f"{name} = {kind}.from_pretrained(folder)" for name, kind in classes.items()),
    ]
    parts = (["import runpy"], imports, setup, body)
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def new_tokens(signature: Signature) -> int:
    if signature.max_decoder_length is None:
        return NEW_TOKENS
    return max(1, min(NEW_TOKENS, signature.max_decoder_length - MAX_IDS))


def chat_inputs(source: SourceModel, signature: Signature, tensors: str) -> list[str]:
    """The lines that make `inputs` by the chat template; none unless it gives ids that fit."""
    if not signature.decoder or not getattr(source.tokenizer, "chat_template", None):
        return []
    try:
        ids = deepcopy(source.tokenizer).apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_dict=True
        )["input_ids"]
    except Exception:  # A template may want other roles, or content in parts.
        return []
    size = part_config(source.config, _reader(signature)).vocab_size
    if not _fits(ids, signature) or max(ids) >= size:
        return []
    lines = [
        f'messages = [{{"role": "user", "content": "{QUESTION}"}}]',
        "inputs = tokenizer.apply_chat_template(",
        f'    messages, add_generation_prompt=True, return_dict=True, return_tensors="{tensors}"',
        ")",
    ]
    has_types = "token_type_ids" in source.tokenizer.model_input_names
    return [*lines, 'inputs.pop("token_type_ids", None)'] if has_types else lines


def printed_text(signature: Signature, lines: list[str]) -> str:
    """The line that follows those. Of a chat, it prints the answer alone."""
    repeats_chat = signature.decoder == "causal" and "apply_chat_template" in "".join(lines)
    row = 'tokens[0, inputs["input_ids"].shape[1] :]' if repeats_chat else "tokens[0]"
    return f"print(tokenizer.decode({row}, skip_special_tokens=True))"


def _text_inputs(source: SourceModel, signature: Signature) -> list[str]:
    if chat := chat_inputs(source, signature, "np"):
        return chat
    sentence = SENTENCES[str(signature.decoder)]
    if _fits(token_ids(source, _reader(signature), sentence), signature):
        return [f'inputs = tokenizer("{sentence}", return_tensors="np")']
    vocabulary = vocabulary_of(source, _reader(signature))
    ids = [int(i) for i in (*vocabulary.prefix, *vocabulary.stream[:5], *vocabulary.suffix)]
    ids = ids[-min(MAX_IDS, signature.max_length or MAX_IDS) :]
    return [
        f"ids = np.array([{ids}])  # from your tokenizer",
        'inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}',
    ]


def _media_inputs(source: SourceModel, reads: str | None) -> list[str]:
    if reads is None:
        shapes = {name: value.shape for name, value in source.dummy_encoder_inputs(1).items()}
        ones = ", ".join(f'"{name}": np.ones({shape})' for name, shape in shapes.items())
        return [f"inputs = {{{ones}}}  # your prepared input"]
    if source.processor is None or getattr(source.config, "num_channels", 3) != 3:
        main = source.main_input
        sample = image_inputs(source, 1) if reads == "image" else audio_inputs(source, [1], ())
        return [
            f'inputs = {{"{main}": np.random.randn{sample[main].shape}}}  # your prepared input'
        ]
    if reads == "image":
        return [
            'image = Image.radial_gradient("L").convert("RGB")  # or Image.open("photo.jpg")',
            'inputs = processor(images=image, return_tensors="np")',
        ]
    mask = "" if has_fixed_window(source.processor) else ", return_attention_mask=True"
    return [
        "rate = processor.sampling_rate",
        "audio = np.random.default_rng(0).normal(0, 0.1, rate)  # your recording, mono",
        f'inputs = processor(audio, sampling_rate=rate{mask}, return_tensors="np")',
    ]


def _reader(signature: Signature) -> Part:
    return "decoder" if signature.decoder == "causal" else "encoder"


def _fits(ids: list[int], signature: Signature) -> bool:
    needed = len(ids) + (new_tokens(signature) if signature.decoder == "causal" else 0)
    return bool(ids) and needed <= (signature.max_length or needed)
