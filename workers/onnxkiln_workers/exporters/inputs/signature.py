"""What a model reads, how it decodes and how long its input may be, from its task and config."""

from dataclasses import dataclass
from typing import Any, Literal

from onnxkiln_workers.exporters.inputs.source_model import SourceModel

Modality = Literal["text", "image", "audio", "text and image", "dummy"]

# What each task with samples of its own reads, and the outputs that its graph must have.
TASKS: dict[str, tuple[set[Modality], tuple[str, ...]]] = {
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
MODALITIES: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
EMBEDDING_TASKS = ("feature-extraction", "zero-shot-image-classification")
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
class Signature:
    # `dummy`: the task has no samples of its own, and runs on Optimum's.
    reads: Modality
    # `causal`: one graph that continues its input; `cross`: a decoder that reads an encoder.
    decoder: Literal["causal", "cross"] | None
    outputs: tuple[str, ...]
    # In tokens; None where the model sets no limit.
    max_length: int | None
    max_decoder_length: int | None
    window: int | None


def signature_of(source: SourceModel) -> Signature:
    config = source.config
    decoder: Literal["causal", "cross"] | None = None
    if source.task == "text-generation":
        decoder = "causal"
    elif config.is_encoder_decoder and source.task in SPLIT_TASKS:
        decoder = "cross"
    reads = _modality(source, decoder)
    outputs = () if reads in ("dummy", "text and image") else TASKS[source.task][1]
    if source.embeds_sentences:
        outputs += ("sentence_embedding",)
    reader, writer = part_config(config, "encoder"), part_config(config, "decoder")
    if decoder == "causal":
        reader = writer
    limit = _setting(reader, "max_encoder_position_embeddings", *LENGTH_SETTINGS)
    decoder_limit = _setting(
        writer, "max_target_positions", "max_decoder_position_embeddings", *LENGTH_SETTINGS
    )
    offset = source.position_offset
    limit, decoder_limit = limit and limit - offset, decoder_limit and decoder_limit - offset
    return Signature(
        reads=reads,
        decoder=decoder,
        outputs=outputs,
        max_length=decoder_limit if decoder == "causal" else limit,
        max_decoder_length=decoder_limit,
        window=_setting(reader, *WINDOW_SETTINGS) if reads == "text" else None,
    )


def part_config(config: Any, part: Literal["encoder", "decoder"]) -> Any:
    """The config of one half of a composite model; any other model's own."""
    for name in (part, "text_config"):
        if hasattr(getattr(config, name, None), "to_dict"):
            return getattr(config, name)
    return config


def mel_bins(config: Any) -> int | None:
    return _setting(getattr(config, "encoder_config", config), "num_mel_bins")


def _modality(source: SourceModel, decoder: str | None) -> Modality:
    if source.has_towers:
        return "text and image"
    main = "input_ids" if decoder == "causal" else source.main_input
    reads = MODALITIES.get(main, "dummy")
    if source.task not in TASKS or reads not in TASKS[source.task][0]:
        return "dummy"
    if source.task == "feature-extraction":
        # A model that reads two things at once: text and images, or an image and points on it.
        others = {*MODALITIES, "bbox", "input_points", "visual_embeds"} - {main}
        if any(source.accepts(name) for name in others):
            return "dummy"
        if reads != "text" and source.config.is_encoder_decoder:
            return "dummy"
    if source.accepts("bbox"):
        return "dummy"
    if main == "input_features" and source.processor is None:
        return reads if mel_bins(source.config) else "dummy"
    return reads


def _setting(config: Any, *names: str) -> int | None:
    for name in names:
        value = getattr(config, name, None)
        value = max(value) if isinstance(value, list) and value else value
        if isinstance(value, int) and not isinstance(value, bool) and value > 0:
            return value
    return None
