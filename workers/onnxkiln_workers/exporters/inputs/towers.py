"""A model that embeds texts and images apart, as CLIP does: its two sides, and their snippet."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.agreement import Tensors
from onnxkiln_workers.exporters.bundle.manifest import Graph, Input
from onnxkiln_workers.exporters.inputs.cases import Sampler
from onnxkiln_workers.exporters.inputs.emitted import emitted_inputs
from onnxkiln_workers.exporters.inputs.media import image_inputs
from onnxkiln_workers.exporters.inputs.snippets import FOLDER
from onnxkiln_workers.exporters.inputs.text import token_ids
from onnxkiln_workers.pipeline.runtime.cuts import needed_for
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph

EMBEDDINGS = {"text_model.onnx": "text_embeds", "vision_model.onnx": "image_embeds"}
_TEXTS = '["a photo of a bowl", "a dark circle on a white wall"]'
_MOST_IDS = 7  # in a snippet without a tokenizer


def towers_of(folder: Path, whole: Graph) -> tuple[Graph, ...]:
    """None unless the graph has both embeddings, and no input reaches both."""
    outputs = {value.name: value for value in load_graph(folder / whole.file).graph.outputs}
    towers = []
    for file, name in EMBEDDINGS.items():
        if name not in outputs or len(outputs[name].shape or ()) != 2:
            return ()
        needed = {value.name for value in needed_for(outputs[name])}
        inputs = tuple(each for each in whole.inputs if each.name in needed)
        towers.append(replace(whole, file=file, inputs=inputs, outputs=(name,)))
    text, vision = towers
    return (text, vision) if set(text.inputs).isdisjoint(vision.inputs) else ()


def preparation(sampler: Sampler, towers: tuple[Graph, ...]) -> str:
    """The snippet's first part, which leaves `text_feed` and `image_feed`."""
    text, vision = towers
    body = "\n".join([FOLDER, "", *_texts(sampler, text), "", *_images(sampler, vision)])
    classes = [name for name in ("AutoImageProcessor", "AutoTokenizer") if name in body]
    imports = [
        "import numpy as np",
        "import onnxruntime",
        *["from PIL import Image"] * ("Image." in body),
        *[f"from transformers import {', '.join(classes)}"] * bool(classes),
    ]
    return "\n".join([*imports, "", body, ""])


def calls(provider: Provider) -> str:
    """Its second part, which leaves the `EMBEDDINGS`."""
    preload = "onnxruntime.preload_dlls()  # CUDA and cuDNN, if pip installed them\n"
    return f"""
# Each tower runs without the other.
{preload * (provider == "cuda")}providers = ["{provider.upper()}ExecutionProvider"]
text_model = onnxruntime.InferenceSession(f"{{folder}}/text_model.onnx", providers=providers)
(text_embeds,) = text_model.run(None, text_feed)
vision_model = onnxruntime.InferenceSession(f"{{folder}}/vision_model.onnx", providers=providers)
(image_embeds,) = vision_model.run(None, image_feed)
print(image_embeds @ text_embeds.T)  # how well each image matches each text
"""


def _texts(sampler: Sampler, tower: Graph) -> list[str]:
    source, longest = sampler.source, sampler.signature.max_length
    is_full = source.reads_padding and longest
    if not token_ids(source, "encoder"):
        words = sampler.source_vocabulary.fill(np.ones((1, min(_MOST_IDS, longest or 99)), int))
        lines = [f"ids = np.array({words.tolist()}, np.int64)  # from your tokenizer"]
        if is_full:
            room, pad = f"{longest} - ids.shape[1]", sampler.source_vocabulary.pad
            lines.append(f"ids = np.pad(ids, [(0, 0), (0, {room})], constant_values={pad})")
        return [*lines, *_feed("text_feed", _around(tower, "ids") | {"input_ids": "ids"})]
    padding = '"max_length"' if is_full else "True"
    limit = f", truncation=True, max_length={longest}" if longest else ""
    given = _taken(tower, {"input_ids", *source.tokenizer.model_input_names}, "tokens")
    return [
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        f"texts = {_TEXTS}",
        *["# This model reads the padding too, so always pad to its full length."] * bool(is_full),
        f'tokens = tokenizer(texts, padding={padding}{limit}, return_tensors="np")',
        *_feed("text_feed", _around(tower, 'tokens["input_ids"]') | given),
    ]


def _around(tower: Graph, ids: str) -> dict[str, str]:
    """The required inputs, where no tokenizer gives them."""
    return {
        each.name: f"np.{'ones' if each.meaning == 'mask' else 'zeros'}_like({ids}, np.int64)"
        for each in tower.inputs
        if not each.has_default
    }


def _images(sampler: Sampler, tower: Graph) -> list[str]:
    source = sampler.source
    sample, own = sampler.images(1), image_inputs(source, 1)["pixel_values"]
    if source.processor is None or own.shape != sample["pixel_values"].shape:
        made = {each.name: _like(each, sample) for each in tower.inputs if each.name in sample}
        return ["# In place of your prepared image:", *_feed("image_feed", made)]
    return [
        "processor = AutoImageProcessor.from_pretrained(folder)",
        'images = [Image.radial_gradient("L").convert("RGB")]  # or Image.open("photo.jpg")',
        'pixels = processor(images=images, return_tensors="np")',
        *_feed("image_feed", _taken(tower, {*sample, *emitted_inputs(source)}, "pixels")),
    ]


def _like(item: Input, sample: Tensors) -> str:
    value = sample[item.name]
    if value.dtype.kind == "f":
        return f"np.random.default_rng(0).normal(size={value.shape}).astype(np.{item.dtype})"
    if item.name.endswith("mask"):
        return f"np.ones({value.shape}, np.{item.dtype})"
    return f"np.array({value.tolist()}, np.{item.dtype})"


def _taken(tower: Graph, given: set[str], batch: str) -> dict[str, str]:
    return {
        each.name: f'np.asarray({batch}["{each.name}"], np.{each.dtype})'
        for each in tower.inputs
        if each.name in given
    }


def _feed(name: str, values: dict[str, str]) -> list[str]:
    return [f"{name} = {{", *(f'    "{key}": {value},' for key, value in values.items()), "}"]
