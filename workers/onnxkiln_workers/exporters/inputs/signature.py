"""What a model reads, how it decodes and how long its input may be, from its task and config."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

from onnxkiln_workers.exporters.inputs.source_model import Subject

Source = Literal["text", "image", "audio", "dummy"]

# What each task with samples of its own reads, and the outputs that its graph must have.
TASKS: dict[str, tuple[set[Source], tuple[str, ...]]] = {
    "feature-extraction": ({"text", "image", "audio"}, ("last_hidden_state",)),
    "fill-mask": ({"text"}, ("logits",)),
    "text-classification": ({"text"}, ("logits",)),
    "token-classification": ({"text"}, ("logits",)),
    "question-answering": ({"text"}, ("start_logits", "end_logits")),
    "text-generation": ({"text"}, ("logits",)),
    "text2text-generation": ({"text"}, ("logits",)),
    "image-classification": ({"image"}, ("logits",)),
    "automatic-speech-recognition": ({"audio"}, ("logits",)),
}
SOURCES: dict[str, Source] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
# With these, Optimum exports an encoder-decoder as an encoder and a decoder.
SPLIT_TASKS = {
    "automatic-speech-recognition",
    "document-question-answering",
    "image-to-text",
    "text2text-generation",
    "visual-question-answering",
}
LENGTH_SETTINGS = ("max_position_embeddings", "max_seq_len")
WINDOW_SETTINGS = (
    "sliding_window",
    "window_size",
    "local_attention",
    "attention_window",
    "attention_chunk_size",
)


@dataclass(frozen=True)
class Form:
    # `dummy`: the task has no samples of its own, and runs on Optimum's.
    source: Source
    # `causal`: one graph that continues its input; `cross`: a decoder that reads an encoder.
    decoder: Literal["causal", "cross"] | None
    outputs: tuple[str, ...]
    # In tokens; None where the model sets no limit.
    max_length: int | None
    max_decoder_length: int | None
    window: int | None


def form_of(subject: Subject) -> Form:
    config = subject.config
    decoder: Literal["causal", "cross"] | None = None
    if subject.task == "text-generation":
        decoder = "causal"
    elif config.is_encoder_decoder and subject.task in SPLIT_TASKS:
        decoder = "cross"
    source = _source(subject, decoder)
    outputs = () if source == "dummy" else TASKS[subject.task][1]
    if subject.sentence_head is not None:
        outputs += ("sentence_embedding",)
    reader, writer = part_config(config, "encoder"), part_config(config, "decoder")
    if decoder == "causal":
        reader = writer
    limit = _setting(reader, "max_encoder_position_embeddings", *LENGTH_SETTINGS)
    decoder_limit = _setting(
        writer, "max_target_positions", "max_decoder_position_embeddings", *LENGTH_SETTINGS
    )
    offset = _position_offset(subject.model)
    limit, decoder_limit = limit and limit - offset, decoder_limit and decoder_limit - offset
    return Form(
        source=source,
        decoder=decoder,
        outputs=outputs,
        max_length=decoder_limit if decoder == "causal" else limit,
        max_decoder_length=decoder_limit,
        window=_setting(reader, *WINDOW_SETTINGS) if source == "text" else None,
    )


def part_config(config: Any, part: Literal["encoder", "decoder"]) -> Any:
    """The config of one half of a composite model; any other model's own."""
    for name in (part, "text_config"):
        if hasattr(getattr(config, name, None), "to_dict"):
            return getattr(config, name)
    return config


def accepts(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _source(subject: Subject, decoder: str | None) -> Source:
    model = subject.model
    main = "input_ids" if decoder == "causal" else model.main_input_name
    source = SOURCES.get(main, "dummy")
    if subject.task not in TASKS or source not in TASKS[subject.task][0]:
        return "dummy"
    if subject.task == "feature-extraction":
        # A model that reads two things at once: text and images, or an image and points on it.
        others = {*SOURCES, "bbox", "input_points", "visual_embeds"} - {main}
        if any(accepts(model, name) for name in others):
            return "dummy"
        if source != "text" and subject.config.is_encoder_decoder:
            return "dummy"
    if accepts(model, "bbox"):
        return "dummy"
    if main == "input_features" and subject.processor is None:
        return source if hasattr(subject.config, "num_mel_bins") else "dummy"
    return source


def _setting(config: Any, *names: str) -> int | None:
    for name in names:
        value = getattr(config, name, None)
        value = max(value) if isinstance(value, list) and value else value
        if isinstance(value, int) and not isinstance(value, bool) and value > 0:
            return value
    return None


def _position_offset(model: Any) -> int:
    """Some models number their positions from just past the padding id, and so have fewer."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return int(module.padding_idx) + 1
    return 0
