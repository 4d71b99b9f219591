"""The pass: try every attention Softmax, and account for each."""

from functools import cache, partial

import onnx_ir as ir

from onnxkiln_workers.contract.graphs import AttentionBlock
from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.analysis.table import HeadHint
from onnxkiln_workers.passes.attention.block import Block, Refusal, UnknownHeads
from onnxkiln_workers.passes.attention.candidates import SOFTMAXES, is_attention, is_quantized
from onnxkiln_workers.passes.attention.lower import Lowering
from onnxkiln_workers.passes.attention.mask import classify_mask
from onnxkiln_workers.passes.attention.products import UNKNOWN_SHAPES
from onnxkiln_workers.passes.attention.recognise import recognise
from onnxkiln_workers.passes.editing.builder import UnreadableSize, editing
from onnxkiln_workers.passes.options import Outcome, PassOptions

_QUANTIZED = (
    "It is quantized: it computes in integers or rounds to them, which the fused operators "
    "would not do. Optimize the float model, and let --precision quantize it."
)


def fuse_attention(model: ir.Model, options: PassOptions) -> Outcome:
    if not nodes.holds(model, *SOFTMAXES):
        return Outcome()
    entries = _sweep(model, options, None)
    open_heads = {UnknownHeads.REASON, UNKNOWN_SHAPES} & {e.reason for e in entries.values()}
    if open_heads and (options.num_heads or options.hidden_size):
        entries |= _sweep(model, options, HeadHint(options.num_heads, options.hidden_size))
    outcome = Outcome(attention=list(entries.values()))
    outcome.changes["blocks fused"] = sum(entry.fused for entry in outcome.attention)
    return outcome


def list_blocks(model: ir.Model, reason: str) -> list[AttentionBlock]:
    """The model's attention blocks, all left unfused for this reason."""
    facts = facts_of(model)
    return [
        AttentionBlock(name=nodes.label(node), branch=branch, fused=False, reason=reason)
        for node, branch in nodes.located(model)
        if nodes.kind(node) in SOFTMAXES and is_attention(facts, node)
    ]


def _sweep(
    model: ir.Model, options: PassOptions, hint: HeadHint | None
) -> dict[ir.Node, AttentionBlock]:
    facts = facts_of(model).assuming_equal_dims(hint)
    entries = {}
    with editing(facts) as builders:
        for builder in builders:
            lowering = Lowering(builder, options, cache(partial(classify_mask, facts.certain)))
            # Decided up front: once a block is fused, its product no longer shows.
            blocks = {node for node in builder.find(*SOFTMAXES) if is_attention(facts, node)}
            for softmax in filter(blocks.__contains__, builder.find(*SOFTMAXES)):
                entry = AttentionBlock(
                    name=nodes.label(softmax), branch=builder.branch, fused=False
                )
                try:
                    block = _recognise_with_hint(facts, softmax)
                    entry = lowering.lower(block, entry)
                except Refusal as refusal:
                    entry.reason = _QUANTIZED if is_quantized(facts, softmax) else str(refusal)
                except UnreadableSize:
                    entry.reason = UNKNOWN_SHAPES
                entries[softmax] = entry
    return entries


def _recognise_with_hint(facts: Facts, softmax: ir.Node) -> Block:
    """Where the heads come in as axes of their own with symbolic sizes, the hint names those."""
    try:
        return recognise(facts, softmax)
    except UnknownHeads as unknown:
        if facts.hint is None:
            raise
        count, size = (n if isinstance(n, int) else 0 for n in unknown.sizes[:2])
        width = facts.hint.hidden_size or 0
        count = count or facts.hint.num_heads or (size and width // size)
        size = size or (count and width // count)
        for open_size, number in zip(unknown.sizes, (count, size, size), strict=True):
            if (name := dims.lone_symbol(open_size)) and number:
                facts.symbols.equal[name] = number
        return recognise(facts, softmax)
