"""Score an output head's likeliest tokens again, in floats.

    draft = x @ W'
    best = TopK(draft)
    logits = ScatterElements(draft, best, rows(best) @ x)

The head is the largest read of a step, and its error decides between close tokens. A draft in few
bits finds those tokens, and only their rows are read in full.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder
from onnxkiln_workers.passes.quantize.weights import Weight

# On SmolLM2, 32 remove three quarters of a 4-bit head's divergence. Each takes a row of floats for
# every token of a call.
CANDIDATES = 32
# With fewer tokens, the draft saves less than these nodes cost.
MIN_VOCABULARY = 8192
_PRODUCT = "com.microsoft.MatMulNBits"


def is_head(weight: Weight) -> bool:
    """Whether it scores a vocabulary, which only arithmetic then parts from an output."""

    def ends(value: ir.Value) -> bool:
        later = (n for n in value.consumers() if nodes.kind(n) in nodes.UNARY | nodes.BROADCASTING)
        return value.is_graph_output() or any(ends(node.outputs[0]) for node in later)

    is_large = bool(weight.products) and weight.matrix_IO.shape[1] >= MIN_VOCABULARY
    return is_large and all(ends(product.outputs[0]) for product in weight.products)


def fits_beside_its_logits(head: Weight) -> bool:
    """A token's rows are in memory three times: that may be twice as much as its logits."""
    inputs, tokens = head.matrix_IO.shape
    return 3 * CANDIDATES * inputs <= 2 * tokens


def rescored(
    builder: NodeBuilder, draft: ir.Value, x: ir.Value, rows: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    op, last = builder.op, builder.ints(-1)
    # On no tokens, TopK in onnxruntime 1.30 and before divides by zero unless it is to find none.
    count = op("Min", op("Size", draft), builder.ints(CANDIDATES))
    _, best = builder.node("TopK", [draft, count], outputs=2, sorted=0)
    scores = op("Squeeze", op("MatMul", rows(best), op("Unsqueeze", x, last)), last)
    return op("ScatterElements", draft, best, scores, axis=-1)


def draft_of(node: ir.Node) -> ir.Node | None:
    """The product whose scores this node corrects, if it ends a rescoring."""
    if nodes.kind(node) != "ScatterElements" or not (top := nodes.made_by(node.inputs[1], "TopK")):
        return None
    return nodes.made_by(node.inputs[0], _PRODUCT) if top.inputs[0] is node.inputs[0] else None


def rescoring_nodes(graph: ir.Graph) -> dict[ir.Node, list[int]]:
    """Those after the draft, each with its inputs that have tokens. They work token by token."""
    found: dict[ir.Node, list[int]] = {}
    for last in graph:
        if (draft := draft_of(last)) is None:
            continue
        with_tokens = {draft.inputs[0], draft.outputs[0]}
        before = _ancestors(last, with_tokens)
        for node in filter(before.__contains__, graph):
            if indices := [index for index, each in enumerate(node.inputs) if each in with_tokens]:
                found[node] = indices
                with_tokens.update(node.outputs)
    return found


def _ancestors(node: ir.Node, stop: set[ir.Value | None]) -> set[ir.Node]:
    makers = (value.producer() for value in nodes.operands(node) if value not in stop)
    return {node}.union(*(_ancestors(maker, stop) for maker in makers if maker))
