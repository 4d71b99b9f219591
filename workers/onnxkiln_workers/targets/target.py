"""What a runtime can run, and which forms it prefers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.targets import TargetName, minor_of
from onnxkiln_workers.targets import since


@dataclass(frozen=True, kw_only=True)
class Target:
    provider: Provider
    name: str  # in messages
    consumer: TargetName = "onnxruntime"
    # Of a task and a model type, before any weight is read: raises if the consumer has no such.
    admit: Callable[[str, str], None] = lambda task, model_type: None

    release: str | None = None  # of onnxruntime, in which the artifact must be right
    max_ir_version: int | None = None  # where it is set, graphs are brought down to both ceilings
    has_own_operators: bool = True  # onnxruntime's, beside the standard ones
    oldest_release: int  # of onnxruntime 1.x, whose kernels are known
    max_opset: int  # to which a pass may raise a graph
    old_opsets_only: frozenset[str]  # operators that would lose their kernel if it did
    has_slow_skip_norm: bool  # which its sessions make of an Add before a layer norm
    isolates_sessions: bool = False  # as one bad kernel call fails all later ones in its process

    prefers_standard_attention: bool  # to MultiHeadAttention, for padded encoders
    prefers_key_mask: bool  # to a bias, in MultiHeadAttention
    attends_by_row: bool = False  # in a Loop, which a GPU would have to wait for at each turn
    head_alignment: int = 1  # the fused operators handle heads in vectors of this many elements
    may_misalign_bias: bool = False  # MultiHeadAttention, with other than one key for each query
    lowest_bias: float | None = None  # that its fp32 attention takes, if not every float

    has_fp16_kernels: bool = False  # that are its fastest: Flash attention, and products of codes
    without_fp16: frozenset[str] = frozenset()  # operators
    weight_alignment: int = 1  # a quantized matrix's width must be a multiple of it
    quantizes_in_blocks: bool = False  # always, and not only for int4 and a decoder's steps
    rescores_head: bool = False  # in floats, for the tokens that its codes find likeliest
    quantizes_experts: bool = True
    quantizes_convolutions: bool = True
    precisions: tuple[Precision, ...]  # that may speed up any model, the highest first
    decoder_precisions: tuple[Precision, ...] = ("int8", "int4")  # that speed up a decoder too

    @property
    def takes_older_forms(self) -> bool:
        """onnxruntime's own norm and rotary embedding, in place of those of opset 23."""
        return self.has_own_operators and not self.has(since.MODERN_OPSET)

    @property
    def computes_in_half(self) -> bool:
        """Whether every precision below fp32 has fp16 activations, and paths to Flash attention."""
        return self.has_fp16_kernels and self.has_own_operators

    def auto_precisions(self, decodes: bool) -> list[Precision]:
        """What `auto` tries, the highest first."""
        return list(dict.fromkeys(self.precisions + (self.decoder_precisions if decodes else ())))

    def has(self, release: int) -> bool:
        """Whether what came with this release of onnxruntime may be used."""
        return self.release is None or minor_of(self.release) >= release

    def has_own(self, release: int) -> bool:
        """Of an operator of onnxruntime's own."""
        return self.has_own_operators and self.has(release)

    def down_to(self, release: str) -> Self:
        minor = minor_of(release)
        if minor < self.oldest_release:
            raise cannot_work(
                f"{self.name}'s kernels are known from onnxruntime 1.{self.oldest_release} on. "
                "Ask for that release or a later one, or for the provider cpu."
            )
        opsets = [version - 1 for version, known in since.OPSETS.items() if known > minor]
        opsets += [22] if minor < since.MODERN_OPSET else []
        formats = [version - 1 for version, known in since.IR_VERSIONS.items() if known > minor]
        return replace(
            self,
            name=f"onnxruntime {release}",
            release=release,
            max_opset=min([self.max_opset, *opsets]),
            max_ir_version=min(formats, default=max(since.IR_VERSIONS)),
        )


def cannot_work(message: str) -> KilnError:
    return KilnError(ErrorCode.INVALID_VALUE, message)
