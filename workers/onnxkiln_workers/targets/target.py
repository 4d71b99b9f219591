"""What a runtime can run, and which forms it prefers."""

from dataclasses import dataclass

from onnxkiln_workers.contract.accuracy import Precision
from onnxkiln_workers.contract.graphs import Provider


@dataclass(frozen=True, kw_only=True)
class Target:
    provider: Provider
    name: str  # in messages

    oldest_release: int  # of onnxruntime 1.x, whose kernels are known
    max_opset: int  # to which a pass may raise a graph
    old_opsets_only: frozenset[str]  # operators that would lose their kernel if it did
    has_slow_skip_norm: bool  # which its sessions make of an Add before a layer norm

    prefers_standard_attention: bool  # to MultiHeadAttention, for padded encoders
    prefers_key_mask: bool  # to a bias, in MultiHeadAttention
    head_alignment: int = 1  # the fused operators handle heads in vectors of this many elements
    may_misalign_bias: bool = False  # MultiHeadAttention, with other than one key for each query
    lowest_bias: float | None = None  # that its fp32 attention takes, if not every float

    without_fp16: frozenset[str] = frozenset()  # operators
    weight_alignment: int = 1  # a quantized matrix's width must be a multiple of it
    quantizes_in_blocks: bool = False  # always, and not only for int4 and a decoder's steps
    quantizes_experts: bool = True
    precisions: tuple[Precision, ...]  # that may speed up any model, the highest first

    def auto_precisions(self, decodes: bool) -> list[Precision]:
        """What `auto` tries, the highest first. Blocks of weights speed up only a decoder."""
        in_blocks: tuple[Precision, ...] = ("int8", "int4") if decodes else ()
        return list(dict.fromkeys(self.precisions + in_blocks))
