"""Find a model's weight matrices and embedding tables, and every node that reads each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.quantize.experts import Experts, find_experts
from onnxkiln_workers.targets import CPU, Target

# Below these there is no time or space to gain, and a classifier's head or a table of positions
# has much to lose.
MIN_CHANNELS, MIN_TABLE_ROWS = 16, 2048


@dataclass(frozen=True, eq=False)
class Weight:
    value: ir.Value
    products: tuple[ir.Node, ...]  # MatMul or Gemm, with the weight as the second operand
    lookups: tuple[ir.Node, ...]  # Gather
    # Whether it is stored as (outputs, inputs), as a table always is.
    is_transposed: bool
    # Why it has to stay as it is.
    obstacle: str | None
    name: str  # of the first node that reads it
    readers: tuple[str, ...]

    @property
    def parameters(self) -> int:
        assert self.value.const_value is not None
        return self.value.const_value.size

    @property
    def matrix_IO(self) -> np.ndarray:
        assert self.value.const_value is not None
        stored = self.value.const_value.numpy()
        return stored.T if self.is_transposed else stored

    @property
    def activations(self) -> frozenset[ir.Value]:
        """What it is multiplied with. Weights with equal activations share one preparation."""
        return frozenset(nodes.operands(product)[0] for product in self.products)


def find_weights(model: ir.Model, target: Target = CPU) -> list[Weight | Experts]:
    """In the order of their first use. Convolutions' kernels are listed too, with an obstacle."""
    order = {node: index for index, node in enumerate(model.graph.all_nodes())}
    experts = find_experts(model, target)
    found: list[tuple[int, Weight | Experts]] = [(order[e.products[0]], e) for e in experts]
    stacks, counts = {stack for e in experts for stack in e.stacks}, {e.count for e in experts}
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) < 2:
            continue
        uses = sorted(_uses(value), key=lambda use: order[use[0]])
        is_vector = tensor.size == max(tensor.shape.numpy())  # as rotary frequencies are
        if is_vector or value in stacks or all(nodes.kind(n) not in _WEIGHTED for n, _, _ in uses):
            continue
        weight = _weight(value, tensor.shape.numpy(), uses, target)
        has_their_count = (
            weight.obstacle is None and tensor.shape[not weight.is_transposed] in counts
        )
        if has_their_count and any(map(_is_ranked, weight.products)):
            weight = replace(weight, obstacle=_ROUTES)
        found.append((order[uses[0][0]], weight))
    return [weight for _, weight in sorted(found, key=lambda entry: entry[0])]


_WEIGHTED = ("MatMul", "Gemm", "Gather", "Conv", "ConvTranspose", "Einsum")
_ROUTES = "It chooses the experts, where a small error changes the choice."
# What stands between a router's product and its TopK.
_SCORING = nodes.RESHAPES | {"Add", "Cast", "Sigmoid", "Softmax", "Softplus", "Sqrt"}
_Use = tuple[ir.Node, int, bool]  # the reader, which operand, and whether it is transposed


def _uses(value: ir.Value, transposed: bool = False) -> list[_Use]:
    uses = []
    for node, index in value.uses():
        swaps = nodes.kind(node) == "Transpose" and nodes.permutation(node, 2) == (1, 0)
        if swaps and not node.outputs[0].is_graph_output():
            uses += _uses(node.outputs[0], not transposed)
        else:
            uses.append((node, index, transposed != bool(nodes.attribute(node, "transB"))))
    return uses


def _weight(value: ir.Value, shape: Sequence[int], uses: list[_Use], target: Target) -> Weight:
    products = {node: turned for node, index, turned in uses if index == 1 and _is_product(node)}
    lookups = [
        node
        for node, index, turned in uses
        if (nodes.kind(node), index, turned) == ("Gather", 0, False)
        and nodes.attribute(node, "axis", 0) == 0
    ]
    layouts = {*products.values(), *(True for _ in lookups)}
    others = [node for node, _, _ in uses if node not in products and node not in lookups]
    obstacle = None
    if value.is_graph_input() or value.is_graph_output():
        obstacle = "It is an input or output of the graph."
    elif others:
        obstacle = f"{nodes.kind(others[0])} reads it, which has no fast quantized form."
    elif len(shape) != 2 or len(layouts) != 1:
        obstacle = "It is not read as one matrix."
    elif min(shape) < MIN_CHANNELS or (not products and shape[0] < MIN_TABLE_ROWS):
        obstacle = "It is too small to gain from it."
    elif shape[True in layouts] % (multiple := target.weight_alignment):
        obstacle = f"{target.name}'s kernels need a width that is a multiple of {multiple}."
    readers = tuple(nodes.label(node) for node, _, _ in uses)
    name = nodes.label(next(iter(products), uses[0][0]))
    return Weight(value, tuple(products), tuple(lookups), True in layouts, obstacle, name, readers)


def _is_ranked(node: ir.Node) -> bool:
    return any(
        nodes.kind(reader) == "TopK" or (nodes.kind(reader) in _SCORING and _is_ranked(reader))
        for reader in node.outputs[0].consumers()
    )


def _is_product(node: ir.Node) -> bool:
    if nodes.kind(node) != "Gemm":
        return nodes.kind(node) == "MatMul"
    plain = {"alpha": 1, "beta": 1, "transA": 0}
    return all(nodes.attribute(node, name, usual) == usual for name, usual in plain.items())
