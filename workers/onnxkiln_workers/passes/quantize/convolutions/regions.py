"""Which nodes run in 8 bits once some convolutions do.

A region is those convolutions and the nodes between them that have integer kernels too. Each such
node commutes with a positive factor for each channel, so the values that it joins can share their
factors, and the convolutions around them take these into their weights.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes

_POOLS = ("MaxPool", "GlobalAveragePool")
_KEEPING_CHANNELS = nodes.UNARY | {*_POOLS, "AveragePool", "Clip"}


@dataclass(frozen=True)
class Regions:
    convolutions: tuple[ir.Node, ...]
    links: tuple[ir.Node, ...]  # the nodes between them
    # The values that only a ReLU reads, each with its result. Rounding to that range is the ReLU.
    rectified: Mapping[ir.Value, ir.Value]

    @cached_property
    def members(self) -> frozenset[ir.Node]:
        return frozenset((*self.convolutions, *self.links))

    @cached_property
    def values(self) -> list[ir.Value]:
        """All that is held in 8 bits."""
        members = (*self.convolutions, *self.links)
        return list(dict.fromkeys(v for node in members for v in (*data(node), node.outputs[0])))

    def is_edge(self, value: ir.Value) -> bool:
        """Whether it is a float too, on its way in or out."""
        is_read = value.is_graph_output() or not self.members.issuperset(nodes.readers(value))
        return is_read or value.producer() not in self.members

    def sharing_channels(self) -> list[list[ir.Value]]:
        return self._joined_by(self.links)

    def connected(self) -> list[list[ir.Value]]:
        return self._joined_by(self.members)

    def _joined_by(self, joints: Iterable[ir.Node]) -> list[list[ir.Value]]:
        groups = {value: {value} for value in self.values}
        for node in joints:
            group = groups[node.outputs[0]].union(*(groups[value] for value in data(node)))
            groups |= dict.fromkeys(group, group)
        distinct = {id(group): group for group in groups.values()}.values()
        return [[value for value in self.values if value in group] for group in distinct]


def regions_of(graph: ir.Graph, convolutions: Collection[ir.Node]) -> Regions:
    if not convolutions:
        return Regions((), (), {})
    shapes = channel_shapes(graph)
    narrow: set[ir.Node] = set()
    for node in graph:
        is_fed = any(value.producer() in narrow for value in data(node))
        if node in convolutions or (is_fed and _is_link(node, shapes)):
            narrow.add(node)
    # After the last convolution, floats are as quick and more exact.
    for node in reversed(graph):
        is_needed = node in convolutions or narrow.intersection(node.outputs[0].consumers())
        if node in narrow and not (is_needed or ceiling(node)):
            narrow.remove(node)
    links = tuple(node for node in graph if node in narrow and node not in convolutions)
    rectified = {
        data(node)[0]: node.outputs[0]
        for node in links
        if ceiling(node) and nodes.only_reader(data(node)[0])
    }
    return Regions(tuple(node for node in graph if node in convolutions), links, rectified)


def data(node: ir.Node) -> list[ir.Value]:
    """The operands that hold activations."""
    return nodes.operands(node)[: 2 if nodes.kind(node) in ("Add", "Sum") else 1]


def ceiling(node: ir.Node | None) -> float | None:
    """The most that a ReLU gives, such as ReLU6's 6. None for any other node."""
    if node is None or nodes.kind(node) != "Clip":
        return np.inf if nodes.kind(node) == "Relu" else None
    low, high = (constant(nodes.operand(node, index)) for index in (1, 2))
    return None if low is None or high is None or low != 0 or high <= 0 else float(high)


def constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def kernel_of(convolution: ir.Node) -> np.ndarray:
    kernel = constant(convolution.inputs[1])
    assert kernel is not None
    return kernel


def channel_shapes(graph: ir.Graph) -> dict[ir.Value, tuple[int, ...]]:
    """For values around convolutions, the shape that has a number for each of their channels."""
    shapes: dict[ir.Value, tuple[int, ...]] = {}
    for node in graph:
        if nodes.kind(node) == "Conv":
            shapes |= _around(node)
        elif (x := nodes.operand(node, 0)) in shapes and (
            nodes.kind(node) in _KEEPING_CHANNELS or _is_link(node, shapes)
        ):
            shapes[node.outputs[0]] = shapes[x]
    return shapes


def _around(convolution: ir.Node) -> Iterator[tuple[ir.Value, tuple[int, ...]]]:
    x, kernel, *_ = nodes.operands(convolution)
    if kernel.const_value is not None:
        outputs, inputs, *window = kernel.const_value.shape.numpy()
        ones = (1,) * len(window)
        yield x, (inputs * nodes.attribute(convolution, "group", 1), *ones)
        yield convolution.outputs[0], (outputs, *ones)


def _is_link(node: ir.Node, shapes: dict[ir.Value, tuple[int, ...]]) -> bool:
    if nodes.kind(node) in ("Add", "Sum"):
        first, *others = (shapes.get(value) for value in nodes.operands(node))
        return first is not None and others == [first]
    if nodes.kind(node) in _POOLS:
        return len(node.outputs) == 1
    return _pads_with_zeros(node) if nodes.kind(node) == "Pad" else bool(ceiling(node))


def _pads_with_zeros(pad: ir.Node) -> bool:
    """And only around the image."""
    _, *settings = nodes.operands(pad)
    if nodes.attribute(pad, "mode", "constant") != "constant" or nodes.operand(pad, 3):
        return False
    known = [array for array in map(constant, settings) if array is not None]
    if not known or len(known) < len(settings):
        return False
    widths, *fill = known
    return not widths.reshape(2, -1)[:, :2].any() and not np.any(fill)
