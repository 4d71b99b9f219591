"""Which operators work token by token, on tensors shaped (batch, tokens, ...)."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes, slicing
from onnxkiln_workers.passes.analysis.dims import Shape
from onnxkiln_workers.passes.analysis.facts import Facts

TOKENS = 1  # the axis
_ALONG_AN_AXIS = {"Concat": 0, "Gather": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0}
NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "Squeeze", "Unsqueeze")


def token_axes(facts: Facts, node: ir.Node) -> dict[int, int] | None:
    """If each token of the outputs needs only that token of the inputs: its axis in each.

    An input that is not listed, such as a weight or an attention's keys, is read whole.
    """
    shapes = [facts.shape(value) for value in node.inputs]
    result, kind = facts.shape(node.outputs[0]), nodes.kind(node)
    if not result or len(result) < 2 or not shapes:
        return None
    if any(s is None for s, value in zip(shapes, node.inputs, strict=True) if value is not None):
        return None
    if kind in nodes.UNARY or kind in nodes.BROADCASTING or kind == "Clip":
        axes = {}
        for index, shape in enumerate(shapes):
            axis = len(shape or ()) - len(result) + TOKENS
            if shape and axis >= 0 and shape[axis] != 1:
                if shape[axis] != result[TOKENS]:
                    return None
                axes[index] = axis
        return axes
    source = shapes[0] or ()
    if source[:2] != result[:2]:
        return None
    if kind in nodes.ATTENTION:
        return _query_axes(facts, node) if len(source) == 3 and is_stateless(node) else None
    if kind == "RotaryEmbedding" and len(source) == 3 and len(nodes.operands(node)) == 3:
        return dict.fromkeys(range(3), TOKENS)
    if kind == "com.microsoft.RotaryEmbedding" and len(source) == 3 and shapes[1] == source[:2]:
        return dict.fromkeys(range(2), TOKENS)  # Its tables are looked up by position.
    if not _keeps_leading_axes(facts, node, len(source), len(result)):
        return None
    return dict.fromkeys(range(len(shapes)) if kind == "Concat" else [0], TOKENS)


def can_run_on_any_tokens(facts: Facts, node: ir.Node, axes: Mapping[int, int]) -> bool:
    """Whether the node may be given the tokens of several rows as one, or any one token of each.

    `axes` are its `token_axes`.
    """
    result = node.outputs[0]
    for index, value in enumerate(node.inputs):
        shape = facts.shape(value) or ()
        if index not in axes and len(shape) == facts.rank(result) and shape[0] != 1:
            return False  # It differs from row to row.
    involved = (*node.outputs, *(node.inputs[index] for index in axes))
    is_plain = set(axes.values()) == {TOKENS} and are_alike(facts, involved)
    return is_plain and nodes.kind(node) not in nodes.ATTENTION


def are_alike(facts: Facts, values: Sequence[ir.Value | None]) -> bool:
    """Whether they have the same rows and tokens at every feed, and fixed sizes besides."""
    return all(
        grid(facts, value) == grid(facts, values[0]) != ()
        and dims.static((facts.shape(value) or ())[2:]) is not None
        for value in values
    )


def grid(facts: Facts, value: ir.Value | None) -> Shape:
    return (facts.certain.shape(value) or ())[:2]


def is_stateless(attention: ir.Node) -> bool:
    """Whether it takes no cache, and nothing reads its keys, values or scores."""
    rest = attention.inputs[nodes.ATTENTION[nodes.kind(attention)].past_key :]
    is_read = any(value.uses() or value.is_graph_output() for value in attention.outputs[1:])
    return not is_read and all(value is None for value in rest)


def is_positional(attention: ir.Node) -> bool:
    """Whether the operator itself hides keys by a query's position: it is causal, or windowed."""
    causal = (nodes.attribute(attention, name) for name in ("unidirectional", "is_causal"))
    windows = (nodes.attribute(attention, f"{side}_window_size", -1) for side in ("left", "right"))
    return any(causal) or max(windows) >= 0


def picked_token(facts: Facts, node: ir.Node, index: int) -> int | None:
    """0 or -1, if the node takes only the first or the last token of its input `index`."""
    rank = facts.rank(node.inputs[index])
    if index != 0 or rank < 2:
        return None
    if nodes.kind(node) == "Gather" and nodes.attribute(node, "axis", 0) % rank == TOKENS:
        positions = facts.sizes(node.inputs[1])
        return 0 if positions == (0,) else -1 if positions == (-1,) else None
    if nodes.kind(node) == "Slice" and (spans := slicing.spans(facts, node)) and TOKENS in spans:
        bounds = facts.argument(node, "starts", 1), facts.argument(node, "ends", 2)
        if len(spans) == 1 and spans[TOKENS].step == 1 and bounds == ((0,), (1,)):
            return 0
    return None


def _query_axes(facts: Facts, attention: ir.Node) -> dict[int, int]:
    """A bias has a row for each query, and so has a key mask of three axes."""
    key_mask, bias, _ = nodes.ATTENTION[nodes.kind(attention)]
    axes = {0: TOKENS}
    for index, least in ((key_mask, 3), (bias, 2)):
        if index is not None and (rank := facts.rank(nodes.operand(attention, index))) >= least:
            axes[index] = rank - 2
    return axes


def _keeps_leading_axes(facts: Facts, node: ir.Node, rank: int, result_rank: int) -> bool:
    kind = nodes.kind(node)
    if kind == "MatMul":
        return rank >= 3 and facts.rank(node.inputs[1]) == 2
    if kind == "Reshape":
        target = dims.static(facts.sizes(node.inputs[1])) or ()
        return target[:2] == (0, 0) and not nodes.attribute(node, "allowzero")
    if kind == "Expand":  # of the rows alone
        return rank == result_rank and (facts.sizes(node.inputs[1]) or ())[1:] == (1,) * (rank - 1)
    if kind in NORMS:
        weights = (facts.shape(value) or () for value in node.inputs[1:])
        return nodes.attribute(node, "axis", -1) % rank > 1 and all(len(w) < 2 for w in weights)
    if kind in _ALONG_AN_AXIS and facts.opset >= 13:
        return nodes.attribute(node, "axis", _ALONG_AN_AXIS[kind]) % rank > 1
    if kind == "Slice":
        return min(slicing.spans(facts, node) or [0]) > 1
    if kind in _REDUCTIONS and (axes := dims.static(facts.argument(node, "axes", 1))):
        return min(axis % max(rank, result_rank) for axis in axes) > 1
    return False
