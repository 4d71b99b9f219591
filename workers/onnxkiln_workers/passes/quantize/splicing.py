"""Put new nodes in the place of one node, in whichever branch it is, with weights in common."""

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.prune import prune

# The graph input that says which of the switched replacements is on.
SWITCH = "kiln_switch"


class Splicer:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._names = (f"kiln_q{number}" for number in count())
        self._constants: dict[Hashable, ir.Value] = {}
        self._shared: dict[Hashable, Any] = {}
        self._pending: list[ir.Node] = []
        self._scope: Hashable = None

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        domain, _, op_type = kind.rpartition(".")
        node = ir.node(op_type, inputs, attributes, domain=domain, name=next(self._names))
        node.outputs[0].name = node.name
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        self._pending.append(node)
        return node.outputs[0]

    def like(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        settings = {name: nodes.attribute(node, name) for name in node.attributes}
        return self.op(nodes.kind(node), *inputs, **settings)

    def reduce(self, kind: str, value: ir.Value, axis: int) -> ir.Value:
        if self.model.opset_imports[""] < 18:
            return self.op(kind, value, axes=[axis])
        return self.op(kind, value, self.small([axis], np.int64))

    def constant(self, key: Hashable, make: Callable[[], np.ndarray]) -> ir.Value:
        """Stored once, in the main graph, however many branches read it."""
        if key not in self._constants:
            tensor = ir.Tensor(np.require(make(), requirements="C"))
            value = ir.val(
                next(self._names), tensor.dtype, tensor.shape.numpy(), const_value=tensor
            )
            self.model.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def small(self, content: npt.ArrayLike, dtype: npt.DTypeLike) -> ir.Value:
        """In the branch itself: shape inference looks no further for axes and sizes."""
        array = np.asarray(content, dtype)
        key = array.dtype, array.shape, array.tobytes()
        return self.shared(key, lambda: self.op("Constant", value=ir.tensor(array)))

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Nodes that the replacements in one graph have in common. Replace in the graph's order."""
        if (self._scope, key) not in self._shared:
            self._shared[self._scope, key] = make()
        return self._shared[self._scope, key]

    def replace(self, node: ir.Node, build: Callable[[], ir.Value], switch: int | None) -> None:
        """With a `switch`, the new nodes run when `SWITCH` is that number, else the old one."""
        graph, old = node.graph, node.outputs[0]
        assert graph is not None
        self._scope = graph if switch is None else node
        new = build()
        if switch is not None:
            new = self._either(node, new, switch)
        graph.insert_before(node, self._taken())
        name, old.name = old.name, next(self._names)
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node, safe=True)

    def finish(self) -> None:
        prune(self.model.graph)

    def _either(self, node: ir.Node, new: ir.Value, switch: int) -> ir.Value:
        def branch(result: ir.Value) -> ir.Graph:
            result.dtype = ir.DataType.FLOAT
            return ir.Graph([], [result], nodes=self._taken(), name=next(self._names))

        on = branch(new)
        off = branch(self.like(node, node.inputs))
        inputs = self.model.graph.inputs
        if inputs[-1].name != SWITCH:
            inputs.append(ir.val(SWITCH, ir.DataType.INT64, [1]))
        self._scope = node.graph
        is_on = self.op("Equal", inputs[-1], self.small([switch], np.int64))
        return self.op("If", is_on, then_branch=on, else_branch=off)

    def _taken(self) -> list[ir.Node]:
        taken, self._pending = self._pending, []
        return taken
