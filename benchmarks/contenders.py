"""The contenders: what each needs installed, which rows it enters, and what builds and runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.table import CPU, CUDA, SMOLLM, Row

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
    enters: Callable[[Row], bool] = lambda row: row.precision == "fp32"
    engine: str = "onnxruntime"  # a function in serve.py
    packages: tuple[str, ...] = ()  # for `pip install`, into its own environment
    providers: tuple[str, ...] = (CPU, CUDA)


def _quantized(row: Row) -> bool:
    return row.precision in ("int8", "int4")


PLAIN = Contender("plain", "plain", lambda row: True)
OURS = Contender("onnxkiln", "ours", lambda row: True)
STOCK = Contender(
    "quantize_dynamic", "quantize_dynamic", lambda row: row.precision == "int8", providers=(CPU,)
)
PEERS = (
    Contender("onnxruntime optimizer", "onnxruntime_optimizer"),
    Contender("onnxslim", "onnxslim", packages=("onnxslim==0.1.98",)),
    Contender(
        "genai builder",
        "genai_builder",
        lambda row: row.model is SMOLLM and not _quantized(row),
        packages=GENAI,
    ),
    Contender(
        "OpenVINO", None, engine="openvino", packages=("openvino==2026.5.1",), providers=(CPU,)
    ),
    Contender("PyTorch", None, engine="pytorch"),
    STOCK,
    Contender(
        "MatMulNBitsQuantizer",
        "block_quantizer",
        lambda row: _quantized(row) and row.model.is_decoder,
    ),
    Contender("Olive", "olive", _quantized, packages=OLIVE, providers=(CPU,)),
)


def entrants(row: Row, provider: str) -> list[Contender]:
    """The plain export first, then ours, then the peers."""
    everyone = (PLAIN, OURS, *PEERS)
    return [each for each in everyone if each.enters(row) and provider in each.providers]
