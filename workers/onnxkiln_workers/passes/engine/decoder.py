"""A decoder's inputs and outputs by their roles, and the facts of a call whose sizes fit."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxkiln_workers.passes.analysis.dims import Shape
from onnxkiln_workers.passes.analysis.facts import MAX_ROUNDS, Facts
from onnxkiln_workers.passes.analysis.symbols import Symbols

QUANTIZED_PRODUCT = "com.microsoft.MatMulNBits"


@dataclass(frozen=True)
class Decoder:
    model: ir.Model
    ids: ir.Value
    mask: ir.Value
    positions: ir.Value | None
    # Each past, declared as (rows, heads, tokens, channels) with both counts fixed: its present.
    caches: dict[ir.Value, ir.Value]
    logits: ir.Value
    context: int  # the most tokens in a row


class CallFacts(Facts):
    """The inputs have the same rows, and the mask covers the cache and the new tokens."""

    def __init__(self, decoder: Decoder, symbols: Symbols) -> None:
        self.decoder = decoder
        self.rows, self.tokens, self.past = map(symbols.of_input, ("rows", "tokens", "past"))
        self.keys = self.past + self.tokens
        super().__init__(decoder.model, symbols)

    def fed(self, value: ir.Value) -> Shape | None:
        if value in self.decoder.caches:
            _, heads, _, channels = super().fed(value) or ()
            return self.rows, heads, self.past, channels
        if value in (self.decoder.ids, self.decoder.mask, self.decoder.positions):
            return self.rows, self.keys if value is self.decoder.mask else self.tokens
        return super().fed(value)


def call_facts(decoder: Decoder) -> CallFacts:
    """No input is broadcast in such a call, so sizes that meet are equal."""
    symbols = Symbols(assumes_equal=True)
    for _ in range(MAX_ROUNDS):
        before, facts = symbols.assumptions, CallFacts(decoder, symbols)
        if symbols.assumptions == before:
            break
    symbols.assumes_equal = False
    return facts
