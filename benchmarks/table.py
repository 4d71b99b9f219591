"""What is measured, and the target for each line."""

from dataclasses import dataclass
from functools import partial

RAGGED = (128, 20, 35, 50, 64, 12, 90, 40)
CPU, CUDA = "cpu", "cuda"
# Whole generations and single calls beside what a user would pick instead, and single calls beside
# the other ONNX optimizers. Each with its rounds: the longer its runs, the fewer.
GENERATION, CALLS, OPTIMIZERS = "generation", "calls", "optimizers"
ROUNDS = {GENERATION: 6, CALLS: 10, OPTIMIZERS: 16}
# Our speed over a peer's.
AHEAD, LEVEL = 1.01, 0.97


@dataclass(frozen=True)
class Model:
    name: str
    hub_id: str
    task: str
    auto_class: str
    # What onnxruntime's optimizer is told: its name for the family, the heads and the width.
    family: tuple[str, int, int] | None = None
    logits: str = "all"

    @property
    def hears(self) -> bool:
        return self.task == "automatic-speech-recognition"

    @property
    def sees(self) -> bool:
        return self.task == "image-classification"

    @property
    def has_two_stacks(self) -> bool:
        return self.task == "text2text-generation" or self.hears

    @property
    def is_decoder(self) -> bool:
        return self.task == "text-generation" or self.has_two_stacks

    @property
    def size_target(self) -> float:
        return 1.3 if self.has_two_stacks else 1.05


@dataclass(frozen=True)
class Rival:
    """A peer that a row names, and what ours should reach against it."""

    name: str
    speed: float | None = None  # ours over its
    lower_kl: bool = False


@dataclass(frozen=True)
class Row:
    model: Model
    words: str
    target: float | None  # the speed-up over the plain export, on the CPU
    lengths: tuple[int, ...] = (1,)
    cache: int = 0
    source: int = 0  # the encoder's positions, for one step of an encoder-decoder
    encoder: bool = False
    precision: str = "fp32"
    rivals: tuple[Rival, ...] = ()
    bounds: tuple[tuple[str, float], ...] = ()  # on the metrics of accuracy.py
    new_tokens: int = 0  # for a whole generation, in place of one call
    suite: str = OPTIMIZERS

    @property
    def title(self) -> str:
        precision = "" if self.precision == "fp32" else f" {self.precision}"
        return f"{self.model.name}{precision}, {self.words}"

    @property
    def table(self) -> str:
        """Its place on the page."""
        return self.precision if self.suite == OPTIMIZERS else self.suite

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
RESNET = Model("ResNet-50", "microsoft/resnet-50", "image-classification",
               "AutoModelForImageClassification")

Q8, Q4, CT2, GENAI = "llama.cpp Q8_0", "llama.cpp Q4_0", "CTranslate2", "onnxruntime-genai"
DYNAMIC, STATIC, STATIC_7 = "quantize_dynamic", "quantize_static", "quantize_static per channel"
generation, call = partial(Row, suite=GENERATION), partial(Row, suite=CALLS)

ROWS = (
    generation(SMOLLM, "128 in, 128 out", None, (128,), new_tokens=128, precision="int8",
               rivals=(Rival(Q8, AHEAD), Rival(CT2, AHEAD)), bounds=(("top token", 0.96),)),
    generation(SMOLLM, "128 in, 128 out", None, (128,), new_tokens=128, precision="int4",
               rivals=(Rival(Q4, LEVEL), Rival(GENAI, LEVEL)), bounds=(("top token", 0.85),)),
    generation(SMOLLM, "128 in, first token", 1.2, (128,), new_tokens=1, precision="int8",
               rivals=(Rival(Q8), Rival(CT2))),
    generation(SMOLLM, "128 in, first token", 1.0, (128,), new_tokens=1, precision="int4",
               rivals=(Rival(Q4), Rival(GENAI))),
    generation(T5, "128 in, 64 out", 1.6, (128,), new_tokens=64),
    generation(T5, "128 in, 64 out", 3.0, (128,), new_tokens=64, precision="int8",
               rivals=(Rival(CT2),)),
    generation(WHISPER, "30 s in, 64 out", 1.7, new_tokens=64),
    generation(WHISPER, "30 s in, 64 out", 2.6, new_tokens=64, precision="int8",
               rivals=(Rival(CT2),)),

    call(SMOLLM, "prefill of 128, all logits", 1.2, (128,), precision="int8"),
    call(SMOLLM, "prefill of 128, all logits", 1.0, (128,), precision="int4"),
    call(MINILM, "1 x 128", None, (128,), rivals=(Rival("OpenVINO", LEVEL),)),
    call(MINILM, "1 x 128", None, (128,), precision="int8",
         rivals=(Rival(DYNAMIC, AHEAD), Rival(CT2, AHEAD)), bounds=(("cosine", 0.995),)),
    call(MINILM, "8 x 128", None, (128,) * 8, rivals=(Rival("OpenVINO", LEVEL),)),
    call(MINILM, "8 x 128", None, (128,) * 8, precision="int8",
         rivals=(Rival(DYNAMIC, AHEAD), Rival(CT2, AHEAD)), bounds=(("cosine", 0.995),)),
    call(MINILM, "ragged batch", 2.25, RAGGED, rivals=(Rival("OpenVINO"),)),
    call(DISTILBERT, "ragged batch", 4.0, RAGGED, precision="int8", rivals=(Rival(DYNAMIC),),
         bounds=(("labels", 0.99),)),
    call(RESNET, "1 x 224 x 224", None, precision="int8",
         rivals=(Rival(STATIC, LEVEL, lower_kl=True), Rival(STATIC_7, LEVEL, lower_kl=True))),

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
    Row(DISTILBERT, "ragged batch", 4.0, RAGGED, precision="int8", rivals=(Rival(DYNAMIC, 1.8),),
        bounds=(("labels", 0.99),)),
    Row(MINILM, "ragged batch", 2.5, RAGGED, precision="int8", rivals=(Rival(DYNAMIC, 1.5),),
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
MODELS = {row.model.name: row.model for row in ROWS if row.table == "fp32"}
# Export, optimize and package, over `optimum-cli export onnx`.
JOB_TIME_TARGET, JOB_MEMORY_TARGET = 1.5, 1.25
JOB_MODELS = (MINILM, BART)


def rows_for(provider: str) -> list[Row]:
    return [row for row in ROWS if provider == CUDA or row.precision != "fp16"]


def matching(rows: list[Row], words: str) -> list[Row]:
    """The rows whose title, precision or suite holds each of the words, as in "smollm2 int4"."""
    wanted = _words(words)
    return [row for row in rows if wanted <= _words(f"{row.title} {row.precision} {row.suite}")]


def _words(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").split())
