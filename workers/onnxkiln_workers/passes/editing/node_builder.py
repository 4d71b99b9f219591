"""Add nodes to one graph and put their results in the place of old values."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.prune import prune

# New nodes of these kinds are named after what they replace, so that a search for a block or a
# layer of the report finds them: `/layer.0/attention/Softmax/kiln_22`. A viewer does not search
# inside an If.
_SOUGHT = re.compile("^If$|Attention|Softmax|MatMul|Conv|MoE|Normalization|RotaryEmbedding")
_OWN_SUFFIX = re.compile(r"/(kiln|engine)_\d+$")


class NodeBuilder:
    """Asking twice for the same node gives the same value, so layers share what they can."""

    def __init__(
        self, model: ir.Model, graph: ir.Graph, branch: str | None, names: Iterator[str]
    ) -> None:
        self.model = model
        self.graph = graph
        self.branch = branch
        self.anchor: ir.Node | None = None  # new nodes go before it, or else to the end
        self.origin: str | None = None  # what they are named after, if not the anchor
        self.has_added = False
        self._names = names
        self._made: dict[Hashable, Any] = {}

    def find(self, *kinds: str) -> Iterator[ir.Node]:
        """The nodes of these kinds, or of any, in order; each becomes the anchor in turn."""
        for node in [node for node in self.graph if not kinds or nodes.kind(node) in kinds]:
            self.anchor = node
            yield node

    def node(
        self, kind: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any
    ) -> Sequence[ir.Value]:
        key = kind, tuple(inputs), outputs, repr(attributes)
        if key not in self._made:
            domain, _, op_type = kind.rpartition(".")
            given = {name: value for name, value in attributes.items() if value is not None}
            node = ir.node(op_type, inputs, given, domain=domain, num_outputs=outputs)
            if domain:
                self.model.opset_imports.setdefault(domain, 1)
            self._insert(node)
            self._made[key] = node.outputs
        return self._made[key]

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(kind, inputs, **attributes)[0]

    def constant(self, content: npt.ArrayLike, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(content, None if dtype is None else dtype.numpy())
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self.weight(ir.Tensor(array))
        return self._made[key]

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        name = next(self._names)
        self.graph.initializers[name] = value = ir.val(
            name, tensor.dtype, tensor.shape.numpy(), const_value=tensor
        )
        return value

    def ints(self, *entries: int) -> ir.Value:
        return self.constant(entries, ir.DataType.INT64)

    def reduce_last_axis(self, kind: str, value: ir.Value) -> ir.Value:
        if self.model.opset_imports[""] < 18:
            return self.op(kind, value, axes=[-1])
        return self.op(kind, value, self.ints(-1))

    def subgraph(self, build: "Callable[[NodeBuilder], ir.Value]") -> ir.Graph:
        """A branch for an `If` or the body of a `Loop`, whose last result is in fp32."""
        graph = ir.Graph([], [], nodes=[], name=next(self._names))
        inner = NodeBuilder(self.model, graph, None, self._names)
        inner.origin = self._origin
        inner.add_output(build(inner))
        return graph

    def add_input(self, type: ir.TypeProtocol, shape: Sequence[int] | None = None) -> ir.Value:
        self.graph.inputs.append(value := ir.val(next(self._names), type=type, shape=shape))
        return value

    def add_output(self, value: ir.Value) -> ir.Value:
        """Return an fp32 value from the graph as well."""
        value = self._returnable(value, self.graph)
        value.dtype = ir.DataType.FLOAT
        self.graph.outputs.append(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Use `new` wherever `old` is used; a graph output keeps its name."""
        if old.is_graph_output():
            self.replace_output(old, new)
        old.replace_all_uses_with(new)

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Return `new` from the graph in the place of `old`, under its name."""
        graph = old.graph
        assert graph is not None
        new = self._returnable(new, graph)
        public, old.name = old.name, next(self._names)
        new.name, new.type, new.shape = public, old.type, old.shape
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = new

    def adopt(self, branch: ir.Graph) -> list[ir.Value]:
        """Move a branch's nodes and weights into this graph; the values that it returned."""
        results, moved = list(branch.outputs), list(branch)
        branch.outputs.clear()
        for name in list(branch.initializers):
            value = branch.initializers.pop(name)
            value.name = next(self._names)
            self.graph.register_initializer(value)
        branch.remove(moved)
        for node in moved:
            # The checks tell a random node's draws from another's by its name.
            if nodes.kind(node) not in nodes.RANDOM or any(n.name == node.name for n in self.graph):
                node.name = _named_after(node.name, node, next(self._names))
            for value in node.outputs:
                value.name = value.name and next(self._names)
        assert self.anchor is not None
        self.graph.insert_before(self.anchor, moved)
        return results

    @property
    def _origin(self) -> str | None:
        return self.origin or (None if self.anchor is None else self.anchor.name)

    def _insert(self, node: ir.Node) -> None:
        for value in node.outputs:
            value.name = next(self._names)
        node.name = _named_after(self._origin, node, str(node.outputs[0].name))
        if self.anchor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.anchor, node)
        self.has_added = True

    def _returnable(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        """Each output must be a value of its own, which one of the graph's nodes computes."""
        if value.producer() and value.graph is graph and not value.is_graph_output():
            return value
        copy = ir.node("Identity", [value], name=next(self._names))
        copy.outputs[0].name, self.has_added = copy.name, True
        graph.append(copy)
        return copy.outputs[0]


def _named_after(origin: str | None, node: ir.Node, own: str) -> str:
    return (
        f"{_OWN_SUFFIX.sub('', origin)}/{own}" if origin and _SOUGHT.search(node.op_type) else own
    )


B = TypeVar("B", bound=NodeBuilder)


@contextmanager
def building(model: ir.Model, make: Callable[..., B], prefix: str = "kiln_") -> Iterator[list[B]]:
    """A builder for each graph, the main one first; on exit, nodes are in order and none dead."""
    graphs = list(nodes.scopes(model.graph))
    taken = {value.name for graph, _ in graphs for value in _values(graph)}
    taken |= {str(node.name).rpartition("/")[2] for graph, _ in graphs for node in graph}
    names = (name for number in count() if (name := f"{prefix}{number}") not in taken)
    builders = [make(model, graph, branch, names) for graph, branch in graphs]
    yield builders
    if any(builder.has_added for builder in builders):
        model.graph.sort()
    prune(model.graph)


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    yield from (value for node in graph for value in node.outputs)
