"""Real tokenizers and processors that fit the zoo's models, made without a download."""

import json
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.zoo.table import BOS, EOS, IMAGE_SIZE, MEL_BINS, POSITIONS, VOCAB_SIZE, ZOO

SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
# Models whose export reads token types.
TOKEN_TYPES = {"bert", "albert", "electra", "roformer", "xlm", "megatron-bert"}


def build_preprocessor(name):
    """A tokenizer for text, an image processor for vision, a processor for speech."""
    entry = ZOO[name]
    if entry.family == "vision":
        return _image_processor(name)
    if entry.family == "speech":
        return _whisper_processor() if name == "whisper" else _ctc_processor(name)
    vocabulary, merges = _byte_pairs()
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if entry.family != "decoder":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", BOS), ("</s>", EOS)],
        )
    types = ["token_type_ids"] if name in TOKEN_TYPES else []
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=POSITIONS,
        model_input_names=["input_ids", *types, "attention_mask"],
        **SPECIAL_TOKENS,
    )


def _byte_pairs():
    tokens = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pairs = [(first, second) for first in "Ġeta" for second in "abcdefghilmnoprstuw"]
    merges = pairs[: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    return {token: index for index, token in enumerate(tokens)}, merges


def _image_processor(name):
    if name == "resnet":
        return transformers.ConvNextImageProcessor(size={"shortest_edge": IMAGE_SIZE})
    return transformers.ViTImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})


def _whisper_processor():
    vocabulary, merges = _byte_pairs()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        lines = ["#version: 0.2", *(" ".join(pair) for pair in merges)]
        Path(folder, "merges.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        tokenizer = transformers.WhisperTokenizer.from_pretrained(folder, **SPECIAL_TOKENS)
    extractor = transformers.WhisperFeatureExtractor(feature_size=MEL_BINS, chunk_length=1)
    return transformers.WhisperProcessor(extractor, tokenizer)


def _ctc_processor(name):
    vocabulary, _ = _byte_pairs()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(str(Path(folder, "vocab.json")))
    # Only models with a layer norm in their convolutions are trained with a mask.
    masked = ZOO[name].settings.get("feat_extract_norm") == "layer"
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked)
    return transformers.Wav2Vec2Processor(extractor, tokenizer)
