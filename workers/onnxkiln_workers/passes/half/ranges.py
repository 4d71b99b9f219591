"""Which fp32 values fp16 cannot hold.

Samples show how large activations get. The rest is read from the graph, because samples can miss
it: a batch without padding has a mask of zeros, and a short text has small positions.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.half.operators import MOVING, PRODUCTS, QUANTIZED, floats, sources

# A quarter of fp16's largest number: other inputs will give larger values than the samples did.
LARGEST = 2.0**14
# Below this fp16 loses digits, and some kernels flush to zero.
SMALLEST = float(np.finfo(np.float16).smallest_normal)
# A constant with more elements is a weight; one with fewer may be a table of frequencies.
MAX_SMALL_ELEMENTS = 1024

# These hand a mask's huge numbers on.
_CARRYING = MOVING | set("Add Clip Div Max Min Mul Neg ReduceMax ReduceMin Sub Sum".split())
_SUMS = frozenset({"CumSum", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"})
# What may stand between a sum, or an epsilon, and the division by it.
_TOWARDS_A_DIVISION = MOVING | set(
    "Add Clip Div Max Mul Pow Reciprocal ReduceMean Sqrt Sub Sum".split()
)


def watched_values(model: ir.Model) -> list[ir.Value]:
    """Those whose largest finite magnitude `to_half` wants, in branches too.

    Two branches may use one name, even for values of different types; the larger peak counts.
    """
    facts = Facts(model)
    computed = (
        value
        for node in model.graph.all_nodes()
        if nodes.kind(node) != "Constant" and not _only_moves(facts, node)
        for value in node.outputs
    )
    return [value for value in floats(facts, (*model.graph.inputs, *computed)) if value.name]


def in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each node after all that it depends on, and so an `If` after its branches."""
    for node in graph:
        for _, inner in nodes.subgraphs(node):
            yield from in_order(inner)
        yield node


def is_weight(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > MAX_SMALL_ELEMENTS


class Ranges:
    def __init__(self, facts: Facts, observed: Mapping[str, float]) -> None:
        self._facts, self._observed = facts, observed
        self._peaks: dict[ir.Value, float] = {}
        # Made from constants alone, perhaps cut or repeated to the inputs' sizes.
        self.fixed: set[ir.Value] = set()
        # Made from integers and small constants: positions, angles, counts and masks.
        self.counted: set[ir.Value] = set()
        # Sums and sums of squares, up to the division by them; and whatever holds an epsilon.
        self.statistics: set[ir.Value] = set()
        self._masked: set[ir.Value] = set()
        for graph in facts.model.graphs():
            for value in floats(facts, graph.initializers.values()):
                self._visit_constant(value)
        for node in in_order(facts.model.graph):
            self._visit(node)

    def peak(self, value: ir.Value | None) -> float:
        if value is None:
            return 0.0
        return self._peaks.get(value, self._observed.get(value.name or "", 0.0))

    def fits(self, value: ir.Value) -> bool:
        is_delicate = value in self.statistics or value in self._masked
        return self.peak(value) <= LARGEST and not is_delicate

    def scores_fit(self, attention: ir.Node) -> bool:
        """A fused operator's scores cannot be watched; its largest single product stands in."""
        past = nodes.operand(attention, nodes.ATTENTION[nodes.kind(attention)].past_key)
        query, key = (self.peak(value) for value in attention.inputs[:2])
        return query * max(key, self.peak(past)) * nodes.attribute(attention, "scale", 1) <= LARGEST

    def _visit_constant(self, value: ir.Value) -> None:
        if value.const_value is None or value.is_graph_input():
            return
        array = value.const_value.numpy()
        peak = self._peaks[value] = float(max(array.max(initial=0), -array.min(initial=0)))
        self.fixed.add(value)
        if not math.isfinite(peak) or (peak > LARGEST and _is_mask(array)):
            self._masked.add(value)
        elif 0 < peak < SMALLEST:
            self.statistics.add(value)

    def _visit(self, node: ir.Node) -> None:
        facts, kind = self._facts, nodes.kind(node)
        results, given = floats(facts, node.outputs), sources(facts, node)
        if not results:
            return
        if _only_moves(facts, node):
            self._peaks |= dict.fromkeys(results, max(map(self.peak, given), default=0.0))
        is_huge = kind == "ConstantOfShape" and abs(float(nodes.fill(node))) > LARGEST
        if is_huge or (kind in _CARRYING and self._masked.intersection(given)):
            self._masked.update(results)

        # A lookup in a matrix, or a product with one, is where a model's activations begin.
        table = node.inputs[0] if kind == "Gather" else None
        begins = table in self.fixed and facts.rank(table) == 2
        begins |= kind in QUANTIZED or (kind in PRODUCTS and any(map(is_weight, given)))
        varying = [value for value in given if value not in self.fixed]
        if not begins and given and not varying:
            self.fixed.update(results)
        elif not begins and self.counted.issuperset(varying):
            self.counted.update(results)
        elif self._is_statistic(node, given):
            self.statistics.update(results)

    def _is_statistic(self, node: ir.Node, given: list[ir.Value]) -> bool:
        kind = nodes.kind(node)
        if kind in _SUMS or _is_summed_square(self._facts, node):
            return True
        inherited = self.statistics.intersection(given)
        if kind in ("Add", "Clip", "Max") and inherited & self.fixed:
            return True
        others = set(given) - inherited - self.fixed - self.counted
        return kind in _TOWARDS_A_DIVISION and bool(inherited - self.fixed) and not others


def _only_moves(facts: Facts, node: ir.Node) -> bool:
    return nodes.kind(node) in MOVING and bool(sources(facts, node))


def _is_mask(array: np.ndarray) -> bool:
    """One huge number, or a table of it and zeros; not a weight with an outlier."""
    return bool(np.all((array == 0) | (np.abs(array) > LARGEST)))


def _is_summed_square(facts: Facts, node: ir.Node) -> bool:
    kind = nodes.kind(node)
    is_square = (kind == "Pow" and facts.scalar(node.inputs[1]) == 2) or (
        kind == "Mul" and node.inputs[0] is node.inputs[1]
    )
    readers = {nodes.kind(reader) for reader in node.outputs[0].consumers()}
    return is_square and bool(readers & {"ReduceMean", "ReduceSum"})
