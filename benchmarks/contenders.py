"""The contenders: what each needs installed, which rows it enters, and what builds and runs it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks import table
from benchmarks.environments import LLAMA_CPP
from benchmarks.table import CPU, CUDA, OPTIMIZERS, SMOLLM, Row

GENAI = ("onnxruntime-genai==0.18.0", "transformers==5.27.1")
# Olive runs with neither the newest opentelemetry-sdk nor the newest genai builder.
OLIVE = (
    "olive-ai==0.13.0",
    "opentelemetry-sdk==1.39.1",
    "onnxruntime-genai==0.14.1",
    "transformers==5.10.4",
)


@dataclass(frozen=True)
class Contender:
    name: str
    builder: str | None  # a function in build.py; None runs the plain export
    enters: Callable[[Row], bool] = lambda row: False  # beside the rows that name it as a rival
    engine: str = "session"  # a module in engines/
    generator: str | None = None  # that for a whole generation, where it is another
    packages: tuple[str, ...] = ()  # for `pip install`, into its own environment
    providers: tuple[str, ...] = (CPU, CUDA)


def _tables(*names: str, decoders: bool = False) -> Callable[[Row], bool]:
    return lambda row: row.table in names and (row.model.is_decoder or not decoders)


def _cpu_only(*arguments: object, **options: object) -> Contender:
    return Contender(*arguments, providers=(CPU,), **options)


PLAIN = Contender("plain", "plain", lambda row: True, generator="optimum")
# What separates this from ours is the graph's gain, and from the plain export the loader's.
PLAIN_IN_LOADER = Contender(
    "plain in our loader", None, lambda row: row.new_tokens > 0, generator="loader"
)
OURS = Contender("onnxkiln", "ours", lambda row: True, generator="loader")
OURS_IN_GENAI = _cpu_only(
    "onnxkiln for genai",
    "ours_for_genai",
    lambda row: any(rival.name == table.GENAI for rival in row.rivals),
    engine="genai",
    packages=GENAI,
)
EARLIER = replace(OURS, name="earlier onnxkiln")  # from another folder of builds
OWN = (OURS, OURS_IN_GENAI)
PEERS = (
    Contender("onnxruntime optimizer", "onnxruntime_optimizer", _tables("fp32")),
    Contender("onnxslim", "onnxslim", _tables("fp32"), packages=("onnxslim==0.1.98",)),
    Contender(
        "genai builder",
        "genai_builder",
        lambda row: row.model is SMOLLM and row.suite == OPTIMIZERS and "fp" in row.precision,
        packages=GENAI,
    ),
    _cpu_only("OpenVINO", None, _tables("fp32"), "openvino", packages=("openvino==2026.5.1",)),
    Contender("PyTorch", None, _tables("fp32"), "pytorch"),
    _cpu_only(table.DYNAMIC, "quantize_dynamic", _tables("int8")),
    _cpu_only(table.STATIC, "quantize_static"),
    _cpu_only(table.STATIC_7, "quantize_static_per_channel"),
    Contender("MatMulNBitsQuantizer", "block_quantizer", _tables("int8", "int4", decoders=True)),
    _cpu_only("Olive", "olive", _tables("int8", "int4"), packages=OLIVE),
    _cpu_only(table.Q8, "llama_cpp", engine="llama", packages=(LLAMA_CPP,)),
    _cpu_only(table.Q4, "llama_cpp", engine="llama", packages=(LLAMA_CPP,)),
    _cpu_only(table.CT2, "ctranslate2", engine="ctranslate", packages=("ctranslate2==4.9.5",)),
    _cpu_only(table.GENAI, "genai_builder", engine="genai", packages=GENAI),
)
EVERYONE = (PLAIN, *OWN, PLAIN_IN_LOADER, *PEERS)


def entrants(row: Row, provider: str) -> list[Contender]:
    """The plain export first, then ours, then the peers."""
    named = {rival.name for rival in row.rivals}
    entering = (each for each in EVERYONE if each.enters(row) or each.name in named)
    return [each for each in entering if provider in each.providers]
