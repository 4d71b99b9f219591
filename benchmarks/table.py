"""What is measured, and the target for each line."""

from dataclasses import dataclass

RAGGED = (128, 20, 35, 50, 64, 12, 90, 40)
CPU, CUDA = "cpu", "cuda"


@dataclass(frozen=True)
class Model:
    name: str
    hub_id: str
    task: str
    auto_class: str
    # What onnxruntime's optimizer is told: its name for the family, the heads and the width.
    family: tuple[str, int, int]
    logits: str = "all"

    @property
    def has_two_stacks(self) -> bool:
        return self.task in ("text2text-generation", "automatic-speech-recognition")

    @property
    def is_decoder(self) -> bool:
        return self.task == "text-generation" or self.has_two_stacks

    @property
    def size_target(self) -> float:
        return 1.3 if self.has_two_stacks else 1.05


@dataclass(frozen=True)
class Row:
    model: Model
    words: str
    target: float | None  # on the CPU; a row without one is for CUDA alone
    lengths: tuple[int, ...] = (1,)
    cache: int = 0
    source: int = 0  # the encoder's positions, for one step of an encoder-decoder
    encoder: bool = False
    precision: str = "fp32"
    over_stock: float | None = None  # the target against onnxruntime's quantize_dynamic
    bounds: tuple[tuple[str, float], ...] = ()  # on the metrics of accuracy.py

    @property
    def title(self) -> str:
        precision = "" if self.precision == "fp32" else f" {self.precision}"
        return f"{self.model.name}{precision}, {self.words}"

    def graph(self, merged: bool) -> str:
        if not self.model.has_two_stacks:
            return "model.onnx"
        if self.encoder:
            return "encoder_model.onnx"
        return "decoder_model_merged.onnx" if merged else "decoder_with_past_model.onnx"


# fmt: off
MINILM = Model("MiniLM", "sentence-transformers/all-MiniLM-L6-v2", "feature-extraction",
               "AutoModel", ("bert", 12, 384))
DISTILBERT = Model("DistilBERT", "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
                   "text-classification", "AutoModelForSequenceClassification", ("bert", 12, 768))
SMOLLM = Model("SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation",
               "AutoModelForCausalLM", ("gpt2", 9, 576))
GPT2 = Model("distilgpt2", "distilbert/distilgpt2", "text-generation", "AutoModelForCausalLM",
             ("gpt2", 12, 768), logits="last")
BART = Model("BART", "facebook/bart-base", "text2text-generation", "AutoModelForSeq2SeqLM",
             ("bart", 12, 768))
T5 = Model("T5", "google-t5/t5-small", "text2text-generation", "AutoModelForSeq2SeqLM",
           ("t5", 8, 512))
WHISPER = Model("Whisper", "openai/whisper-tiny", "automatic-speech-recognition",
                "AutoModelForSpeechSeq2Seq", ("bart", 6, 384))

ROWS = (
    Row(MINILM, "ragged batch", 1.9, RAGGED),
    Row(MINILM, "1 x 128", 1.0, (128,)),
    Row(MINILM, "8 x 128", 1.0, (128,) * 8),
    Row(DISTILBERT, "ragged batch", 2.3, RAGGED),
    Row(DISTILBERT, "1 x 128", 1.12, (128,)),
    Row(SMOLLM, "step on 128", 1.35, cache=128),
    Row(SMOLLM, "step on 512", 1.35, cache=512),
    Row(GPT2, "prefill of 256, last logits", 1.5, (256,)),
    Row(BART, "step", 1.15, cache=32, source=128),
    Row(T5, "step", 1.15, cache=32, source=128),
    Row(WHISPER, "step", 1.15, cache=32, source=1500),
    Row(WHISPER, "encoder", 1.1, encoder=True),
    Row(DISTILBERT, "ragged batch", 4.0, RAGGED, precision="int8", over_stock=1.8,
        bounds=(("labels", 0.99),)),
    Row(MINILM, "ragged batch", 2.5, RAGGED, precision="int8", over_stock=1.5,
        bounds=(("cosine", 0.995),)),
    Row(SMOLLM, "step on 128", 2.3, cache=128, precision="int8",
        bounds=(("top token", 0.94), ("KL", 0.015))),
    Row(BART, "step", 2.0, cache=32, source=128, precision="int8", bounds=(("top token", 0.97),)),
    Row(SMOLLM, "step on 128", 2.8, cache=128, precision="int4",
        bounds=(("top token", 0.82), ("KL", 0.15))),
    Row(DISTILBERT, "ragged batch", None, RAGGED, precision="fp16"),
    Row(SMOLLM, "step on 128", None, cache=128, precision="fp16"),
)
# fmt: on
MODELS = {row.model.name: row.model for row in ROWS}
# Export, optimize and package, over `optimum-cli export onnx`.
JOB_TIME_TARGET, JOB_MEMORY_TARGET = 1.5, 1.25
JOB_MODELS = (MINILM, BART)


def rows_for(provider: str) -> list[Row]:
    return [row for row in ROWS if provider == CUDA or row.target is not None]


def matching(rows: list[Row], words: str) -> list[Row]:
    """The rows whose title or precision holds each of the words, as in "smollm2 int4"."""
    wanted = _words(words)
    return [row for row in rows if wanted <= _words(f"{row.title} {row.precision}")]


def _words(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").split())
