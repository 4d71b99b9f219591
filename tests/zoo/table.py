"""The architectures: two layers, four heads of 16, and whatever makes each one special."""

from copy import deepcopy
from dataclasses import dataclass

import transformers
from packaging.version import Version
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

VOCAB_SIZE = 320
POSITIONS = 256
BOS, PAD, EOS = 0, 1, 2
IMAGE_SIZE = 32
MEL_BINS = 16
EXPORTS_SINCE = {"gemma2": "4.53"}  # Optimum refuses it under an older transformers.

MODEL_CLASSES = {
    "feature-extraction": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "multiple-choice": "AutoModelForMultipleChoice",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "image-classification": "AutoModelForImageClassification",
    "masked-im": "AutoModelForMaskedImageModeling",
    "audio-classification": "AutoModelForAudioClassification",
    "automatic-speech-recognition": "AutoModelForCTC",
}


@dataclass(frozen=True)
class Entry:
    name: str
    family: str  # encoder, decoder, encoder-decoder, vision or speech
    task: str
    settings: dict
    blocks: int  # attention blocks in the artifact, both branches of a merged decoder counted
    gain: float = 1.3  # of each matrix; the scores' spread is about its square

    @property
    def model_type(self):
        return self.settings.get("model_type", self.name)

    @property
    def available(self):
        """False where the installed transformers lacks the architecture, or cannot export it."""
        recent = Version(transformers.__version__) >= Version(EXPORTS_SINCE.get(self.name, "4"))
        return recent and self.model_type in CONFIG_MAPPING_NAMES

    @property
    def attentions(self):
        """The implementations that the installed transformers has for it, the default first."""
        if not self.available:
            return ()
        base = transformers.MODEL_MAPPING[type(self.config())]
        return ("sdpa", "eager") if base._supports_sdpa else ("eager",)

    def config(self, **overrides):
        settings = {"model_type": self.model_type, **deepcopy(self.settings), **overrides}
        return transformers.AutoConfig.for_model(**settings)

    def auto_class(self, task=None):
        task = task or self.task
        if task == "automatic-speech-recognition" and self.config().is_encoder_decoder:
            return transformers.AutoModelForSpeechSeq2Seq
        return getattr(transformers, MODEL_CLASSES[task])


TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
STACK = LAYERS | {"intermediate_size": 96}
TEXT = STACK | {"max_position_embeddings": POSITIONS}
GROUPED = TEXT | {"num_key_value_heads": 2}
GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS}
TWO_STACKS = {
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
}
BART = TWO_STACKS | {"max_position_embeddings": POSITIONS, "decoder_start_token_id": EOS}
T5 = {"d_model": 64, "d_ff": 96, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": PAD}
VIT = STACK | {"image_size": IMAGE_SIZE, "patch_size": 8}
WAVE = STACK | {
    "conv_dim": [16, 16, 16],
    "conv_kernel": [10, 8, 8],
    "conv_stride": [5, 8, 8],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}


def encoder(name, task, shape=TEXT, **settings):
    return Entry(name, "encoder", task, TOKENS | shape | settings, blocks=2)


def decoder(name, shape=GROUPED, gain=1.3, **settings):
    return Entry(name, "decoder", "text-generation", TOKENS | shape | settings, 2, gain)


def seq2seq(name, shape=BART, gain=1.3, **settings):
    settings = TOKENS | shape | settings
    return Entry(name, "encoder-decoder", "text2text-generation", settings, 10, gain)


def vision(name, shape=VIT, blocks=2, **settings):
    return Entry(
        name, "vision", "image-classification", shape | {"num_labels": 5} | settings, blocks
    )


def speech(name, shape=WAVE, blocks=2, **settings):
    return Entry(name, "speech", "automatic-speech-recognition", TOKENS | shape | settings, blocks)


# fmt: off
_ENTRIES = [
    encoder("bert", "feature-extraction"),
    encoder("roberta", "fill-mask", max_position_embeddings=POSITIONS + 2, type_vocab_size=1),
    encoder("xlm-roberta", "token-classification", max_position_embeddings=POSITIONS + 2),
    encoder("distilbert", "text-classification", {"max_position_embeddings": POSITIONS},
            dim=64, n_layers=2, n_heads=4, hidden_dim=96),
    encoder("albert", "question-answering", embedding_size=32),
    encoder("electra", "token-classification", embedding_size=32),
    encoder("mpnet", "feature-extraction", max_position_embeddings=POSITIONS + 2),
    encoder("deberta-v2", "text-classification", pooler_hidden_size=64, relative_attention=True,
            pos_att_type=["p2c", "c2p"], position_buckets=16, position_biased_input=False,
            norm_rel_ebd="layer_norm", share_att_key=True),
    encoder("roformer", "fill-mask", embedding_size=64),
    encoder("modernbert", "fill-mask", local_attention=8, global_attn_every_n_layers=2,
            cls_token_id=BOS, sep_token_id=EOS, reference_compile=False),
    encoder("xlm", "feature-extraction", {"max_position_embeddings": POSITIONS},
            emb_dim=64, n_layers=2, n_heads=4, bos_index=BOS, pad_index=PAD, eos_index=EOS),
    encoder("megatron-bert", "text-classification"),

    decoder("gpt2", GPT),
    decoder("gpt_neo", {"max_position_embeddings": POSITIONS}, gain=0.7, hidden_size=64,
            num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]], window_size=8),
    decoder("gptj", GPT, rotary_dim=8),
    decoder("codegen", GPT, rotary_dim=8, n_ctx=POSITIONS),
    decoder("gpt_neox", TEXT, rotary_pct=0.5),
    decoder("gpt_bigcode", GPT, multi_query=True),
    decoder("opt", LAYERS, ffn_dim=96, word_embed_proj_dim=64, max_position_embeddings=POSITIONS),
    decoder("bloom", {}, hidden_size=64, n_layer=2, n_head=4),
    decoder("falcon", LAYERS, multi_query=True, max_position_embeddings=POSITIONS),
    decoder("mpt", {}, d_model=64, n_layers=2, n_heads=4, max_seq_len=POSITIONS),
    decoder("llama", rope_theta=500.0, tie_word_embeddings=True),
    decoder("mistral", sliding_window=8),
    decoder("qwen2"),
    decoder("qwen3", head_dim=32),
    decoder("gemma", num_key_value_heads=1, head_dim=16),
    decoder("gemma2", head_dim=16, query_pre_attn_scalar=24, sliding_window=8,
            attn_logit_softcapping=5.0, final_logit_softcapping=30.0),
    decoder("phi", TEXT, partial_rotary_factor=0.5),
    decoder("phi3", original_max_position_embeddings=POSITIONS),
    decoder("olmo2"),
    decoder("cohere"),
    decoder("stablelm", partial_rotary_factor=0.5),
    decoder("granite", attention_multiplier=0.2, residual_multiplier=0.8),

    seq2seq("bart"),
    seq2seq("mbart", scale_embedding=True),
    seq2seq("marian", decoder_start_token_id=PAD, forced_eos_token_id=EOS),
    seq2seq("pegasus", decoder_start_token_id=PAD, forced_eos_token_id=EOS),
    seq2seq("m2m_100", encoder_layerdrop=0.0, decoder_layerdrop=0.0),
    seq2seq("t5", T5, gain=0.7, d_kv=16),
    # As in flan-t5: the head size is not the hidden size over the heads, and the head is untied.
    seq2seq("flan-t5", T5, gain=0.7, model_type="t5", d_kv=8, feed_forward_proj="gated-gelu",
            tie_word_embeddings=False),

    vision("vit"),
    vision("deit", architectures=["DeiTForImageClassification"]),
    vision("dinov2", LAYERS, image_size=IMAGE_SIZE, patch_size=8, mlp_ratio=2),
    vision("beit", use_relative_position_bias=True, layer_scale_init_value=1.0),
    vision("swin", {}, image_size=IMAGE_SIZE, patch_size=4, embed_dim=64, depths=[2],
           num_heads=[4], window_size=4, mlp_ratio=2.0),
    vision("resnet", {}, blocks=0, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),

    speech("whisper", TWO_STACKS, blocks=10, num_mel_bins=MEL_BINS, max_source_positions=50,
           max_target_positions=POSITIONS, decoder_start_token_id=BOS, begin_suppress_tokens=None),
    speech("wav2vec2"),
    speech("hubert", feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True),
]
# fmt: on

ZOO = {entry.name: entry for entry in _ENTRIES}
