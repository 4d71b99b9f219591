"""Decide which nodes run in fp16."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.half.operators import (
    BIAS_OF,
    PRODUCTS,
    QUANTIZED,
    floats,
    sources,
    takes_half,
)
from onnxkiln_workers.passes.half.ranges import Ranges, in_order, is_weight
from onnxkiln_workers.targets import Target

_CACHE = ("past_key_values.", "present.")
_HEAVY = PRODUCTS | QUANTIZED | set(BIAS_OF)


def cache_of(facts: Facts) -> set[ir.Value]:
    """The inputs and outputs that become fp16, and what a branch returns as one of them."""
    graph = facts.model.graph
    ends = floats(facts, (*graph.inputs, *graph.outputs))
    found = [value for value in ends if str(value.name).startswith(_CACHE)]
    for value in found:  # it grows meanwhile, for nested branches
        if choice := nodes.made_by(value, "If"):
            found += [branch.outputs[value.index() or 0] for _, branch in nodes.subgraphs(choice)]
    return set(found)


def half_nodes(facts: Facts, ranges: Ranges, keep: Collection[str], target: Target) -> set[ir.Node]:
    order = list(in_order(facts.model.graph))
    in_a_loop = {
        inner
        for node in order
        if nodes.kind(node) != "If"
        for _, body in nodes.subgraphs(node)
        for inner in body.all_nodes()
    }
    half = {
        node
        for node in order
        if sources(facts, node)
        and node not in in_a_loop
        and node.name not in keep
        and takes_half(facts, node, target)
        and _fits(facts, ranges, node)
    }
    cache = cache_of(facts)
    while wider := _joined_to_fp32(facts, ranges, order, half) or _islands(facts, half, cache):
        half -= wider
    return half


def _fits(facts: Facts, ranges: Ranges, node: ir.Node) -> bool:
    given, results = sources(facts, node), floats(facts, node.outputs)
    if (index := BIAS_OF.get(nodes.kind(node))) is not None:
        if not ranges.scores_fit(node):
            return False
        # The bias is brought into range on its way in.
        given = [value for value in given if value is not nodes.operand(node, index)]
    # Without a float result, it compares or rounds, and a lost digit would change its answer.
    exact = results or [value for value in given if value not in ranges.fixed]
    return all(map(ranges.fits, given + results)) and not ranges.counted.issuperset(exact)


def _joined_to_fp32(
    facts: Facts, ranges: Ranges, order: list[ir.Node], half: set[ir.Node]
) -> set[ir.Node]:
    """What prepares a constant for an fp32 node, and what shares a weight with one.

    The first would round the constant. The second would store the weight twice.
    """
    found: set[ir.Node] = set()
    for node in order:
        for value in sources(facts, node) if node not in half else ():
            if is_weight(value):
                found.update(value.consumers())
            elif value in ranges.fixed and (producer := value.producer()):
                found.add(producer)
    return found & half


def _islands(facts: Facts, half: set[ir.Node], cache: set[ir.Value]) -> set[ir.Node]:
    """Groups of light nodes with fp32 all around: their Casts would cost more than fp16 saves."""

    def is_worth_it(node: ir.Node) -> bool:
        values = (*nodes.operands(node), *node.outputs)
        return nodes.kind(node) in _HEAVY or any(is_weight(v) or v in cache for v in values)

    def neighbours(node: ir.Node) -> Iterator[ir.Node | None]:
        yield from (value.producer() for value in sources(facts, node))
        yield from (reader for value in floats(facts, node.outputs) for reader in value.consumers())

    pending = list(filter(is_worth_it, half))
    apart = half.difference(pending)
    while pending:
        joined = apart.intersection(neighbours(pending.pop()))
        apart -= joined
        pending += joined
    return apart
