"""Follow rows and tokens through tensors in which they are not the first two axes."""

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes, slicing
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.tokens.rows import NORMS


class Place(NamedTuple):
    """Two axes of a tensor. Heads may be folded into the rows, each row's side by side."""

    rows: int
    tokens: int


FIRST = Place(0, 1)


def place_after(facts: Facts, node: ir.Node, index: int, place: Place, rows: Dim) -> Place | None:
    """Where the outputs have the tokens of input `index`, if the node keeps those apart."""
    source, kind = facts.shape(node.inputs[index]), nodes.kind(node)
    results = [shape for value in node.outputs if (shape := facts.shape(value))]
    if not source or len(results) < len(node.outputs):
        return None
    if kind == "Transpose":
        return Place(*map(nodes.permutation(node, len(source)).index, place))
    if kind in nodes.RESHAPES:
        return _reshaped(source, results[0], place, rows) if index == 0 else None
    mixed = _mixed_axes(facts, node, index, len(source))
    if mixed is None or any(axis in mixed for axis in place):
        return None
    are_alike = (len(r) == len(source) and all(r[a] == source[a] for a in place) for r in results)
    return place if all(are_alike) else None


def _reshaped(source: Shape, result: Shape, place: Place, rows: Dim) -> Place | None:
    def with_as_much_before(axis: int) -> list[int]:
        before = dims.product(source[:axis])
        return [own for own in range(len(result)) if dims.product(result[:own]) == before]

    found = (
        Place(row, token)
        for row in with_as_much_before(place.rows)
        for token in with_as_much_before(place.tokens)
        if row != token and result[token] == source[place.tokens]
        if isinstance(dims.exact_quotient(result[row], rows), int)
    )
    return next(found, None)


def _mixed_axes(facts: Facts, node: ir.Node, index: int, rank: int) -> Collection[int] | None:
    """Those along which an element of this input may move, or meet another."""
    kind = nodes.kind(node)
    if kind in nodes.UNARY or kind in nodes.BROADCASTING:
        return ()
    if kind == "Concat" or (index == 0 and kind in ("GatherElements", "Split")):
        return (nodes.attribute(node, "axis", 0) % rank,)
    if index != 0:
        return None
    if kind == "Expand":
        return ()
    if kind == "MatMul" or kind in nodes.ATTENTION:
        return (rank - 1,)
    if kind in NORMS:
        return range(nodes.attribute(node, "axis", -1) % rank, rank)
    return slicing.spans(facts, node) if kind == "Slice" else None
