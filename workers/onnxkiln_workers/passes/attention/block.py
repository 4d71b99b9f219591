"""An attention block, apart from how a graph spells it."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import layout
from onnxkiln_workers.passes.analysis.dims import Shape
from onnxkiln_workers.passes.analysis.layout import Axis, Layout, View


class Refusal(Exception):
    """Why a block stays as it is, in words for the report."""


class UnknownHeads(Refusal):
    REASON = (
        "The graph's shapes do not fix the number of heads or their size. "
        "Give them with --num-heads and --hidden-size."
    )

    def __init__(self, sizes: Shape) -> None:
        super().__init__(self.REASON)
        self.sizes = sizes  # the heads, and the channels of a key and of a value


@dataclass(frozen=True)
class Operand:
    """A tensor that is broadcast against the scores."""

    value: ir.Value
    frame: Shape  # the shape of the scores at that point
    order: Axis  # and the order of their runs
    layout: Layout | None  # None where the frame's axes do not line up with the runs


@dataclass(frozen=True)
class Edit:
    """One step from the scaled product towards the Softmax, restated as a step on the bias."""

    kind: Literal["add", "keep", "hide", "scale", "floor"]
    # The addend's sign, what replaces hidden scores, the floor, or the factor; for a scale by
    # an operand, its power.
    number: float
    operand: Operand | None = None


@dataclass(frozen=True)
class Appended:
    """`present = Concat(past, new)` along the keys."""

    past: View
    new: View


@dataclass(frozen=True)
class Cache:
    key: Appended
    value: Appended
    past_tokens: Axis
    new_tokens: Axis


@dataclass(frozen=True)
class Block:
    """`result = Softmax(cap(scale * query . key) + bias) . value`."""

    batch: Axis
    kv_heads: Axis
    group: Axis  # the query heads that share one key head
    tokens: Axis
    keys: Axis
    channels: Axis
    value_channels: Axis

    query: View
    key: View
    value: View
    result: View
    dtype: ir.DataType
    scale: float
    query_factors: tuple[Edit, ...]  # scales that are tensors: fed, or one per head
    softcap: float | None
    edits: tuple[Edit, ...]
    sink: Operand | None  # one more score for each query, which has no value
    nan_guard: bool  # a row with every key at -inf gives zeros
    cache: Cache | None
    heads_first: bool  # keys and values exist as (batch, heads, keys, channels) in any case
    product: ir.Node  # of the probabilities and the values
    replaced: tuple[ir.Value, ...]  # the values that fusing leaves without a use

    @property
    def heads(self) -> Axis:
        return self.kv_heads + self.group

    @property
    def scores(self) -> Layout:
        return self.batch, self.heads, self.tokens, self.keys


def count(axis: Axis) -> int:
    size = layout.size(axis)
    assert isinstance(size, int), "a block's heads and channels are fixed"
    return size
