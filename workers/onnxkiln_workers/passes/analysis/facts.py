"""Each value's type and symbolic shape, and the elements of the small ones.

Exports compute their shapes at run time (`Shape`, `Gather`, `Concat`, `Where`), which general
shape inference gives up on. Here short integer vectors are followed element by element instead.
Only the model's inputs are taken at their word: exporters leave wrong annotations elsewhere.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, folding, nodes, shape_rules, size_rules
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.symbols import Symbols

# Larger tensors are weights or masks: computing them here would cost time and grow the file.
MAX_FOLDED_ELEMENTS = 8192
# A vector of sizes has one entry per axis, or two (pads).
MAX_SIZES = 16
# Each round may reveal equalities that the one before could not see; real graphs need two.
MAX_ROUNDS = 5
# Names that tools write on any dynamic axis, and so say nothing about equality.
PLACEHOLDER = re.compile(r"[^a-z]*|none|null|unk|unknown|dyn|dynamic|any", re.IGNORECASE)
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


@dataclass(frozen=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    sizes: Shape | None = None  # the elements of an integer scalar or short vector
    tensor: ir.TensorProtocol | None = None  # the elements of a constant


@dataclass(frozen=True)
class HeadHint:
    num_heads: int | None
    hidden_size: int | None


class Facts:
    def __init__(
        self, model: ir.Model, symbols: Symbols | None = None, hint: HeadHint | None = None
    ) -> None:
        self.model = model
        self.symbols = symbols or Symbols()
        self.hint = hint
        # Where a symbol that no input carries first shows: (value, index, is it an element?).
        self.origins: dict[str, tuple[ir.Value, int, bool]] = {}
        self.input_dims = self._name_input_dims()
        self._known: dict[ir.Value, Fact] = {}
        self._computed: dict[Hashable, list[np.ndarray] | None] = {}
        self._visit_graph(model.graph)

    def hoping(self, hint: HeadHint | None = None) -> Facts:
        """The facts if symbolic sizes that meet are equal; see `Symbols`."""
        if not self.symbols.open_questions and hint is None:
            return self
        symbols = Symbols()
        symbols.hopeful = True
        for _ in range(MAX_ROUNDS):
            before = symbols.assumptions
            facts = Facts(self.model, symbols, hint)
            if symbols.assumptions == before:
                break
        symbols.hopeful = False
        return facts

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 1)

    def of(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self._known:
            is_weight = value.const_value is not None and not value.is_graph_input()
            self.record(value, Fact(tensor=value.const_value) if is_weight else Fact())
        return self._known[value]

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return self.of(value).dtype

    def shape(self, value: ir.Value | None) -> Shape | None:
        return self._resolved(self.of(value).shape)

    def sizes(self, value: ir.Value | None) -> Shape | None:
        return self._resolved(self.of(value).sizes)

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        tensor = self.of(value).tensor
        return None if tensor is None else tensor.numpy()

    def scalar(self, value: ir.Value | None) -> float | None:
        """The number in a constant with one element."""
        tensor = self.of(value).tensor
        return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None

    def argument(self, node: ir.Node, name: str, index: int) -> Shape | None:
        """A list that is an attribute in old opsets and an input in new ones; () if absent."""
        if name in node.attributes:
            return tuple(nodes.attribute(node, name))
        value = nodes.operand(node, index)
        return () if value is None else self.sizes(value)

    def passes_through(self, node: ir.Node) -> bool:
        """Whether the node's first output is its first input, unchanged."""
        kind = nodes.kind(node)
        if kind in ("Cast", "CastLike"):
            target = nodes.attribute(node, "to") or self.dtype(node.inputs[1])
            return target is not None and target == self.dtype(node.inputs[0])
        if kind == "Dropout":
            training = nodes.operand(node, 2)
            return training is None or self.scalar(training) == 0
        return kind == "Identity" or (kind == "Concat" and len(node.inputs) == 1)

    def unchanged_from(self, value: ir.Value | None) -> ir.Value | None:
        """The first value in a row of nodes that hand it on unchanged."""
        while value is not None and (node := value.producer()) and self.passes_through(node):
            value = node.inputs[0]
        return value

    def visit(self, node: ir.Node) -> None:
        for _, graph in nodes.subgraphs(node):
            self._visit_graph(graph)
        if self.passes_through(node):
            self._known[node.outputs[0]] = self.of(node.inputs[0])
            return
        found = [Fact(*pair) for pair in shape_rules.infer(self, node)]
        found[0] = replace(found[0], sizes=size_rules.infer(self, node, found[0].shape))
        if dims.static(found[0].sizes) is None:
            found = self._fold(node, found)
        for value, fact in zip(node.outputs, found, strict=False):
            self.record(value, fact)

    def record(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact = self._complete(value, fact)
        for is_element, entries in ((False, fact.shape), (True, fact.sizes)):
            for index, dim in enumerate(entries or ()):
                if name := dims.lone_symbol(dim):
                    self.origins.setdefault(name, (value, index, is_element))

    def declared(self, value: ir.Value) -> Shape | None:
        """The annotated shape, for want of better; a name means something only on an input."""
        if value.shape is None:
            return None
        return tuple(
            dim
            if isinstance(dim, int) and dim >= 0
            else self.input_dims.get(str(dim)) or self.symbols.size(value, axis)
            for axis, dim in enumerate(value.shape)
        )

    def unverified(self, value: ir.Value) -> Shape | None:
        """An inner value that only its annotation describes: its rank, and hopefully its sizes."""
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        self.symbols.open_questions += 1
        if self.symbols.hopeful:
            return self.declared(value)
        return tuple(self.symbols.size(value, axis) for axis in range(len(value.shape)))

    def _complete(self, value: ir.Value, fact: Fact) -> Fact:
        """Fill in what follows from the rest: a constant's sizes, known sizes' constant."""
        if fact.tensor is not None:
            fact = Fact(fact.tensor.dtype, tuple(fact.tensor.shape.numpy()), None, fact.tensor)
        shape = dims.static(fact.shape)
        if fact.dtype not in _SIZE_TYPES or shape is None or len(shape) > 1:
            return replace(fact, sizes=None)
        if (count := math.prod(shape)) > MAX_SIZES:
            return replace(fact, sizes=None)
        if fact.tensor is not None:
            return replace(fact, sizes=tuple(map(int, fact.tensor.numpy().flat)))
        if fact.sizes is None or len(fact.sizes) != count:
            return replace(
                fact, sizes=tuple(self.symbols.number(value, "at", i) for i in range(count))
            )
        if (known := dims.static(fact.sizes)) is not None:
            array = np.array(known, np.int64).astype(fact.dtype.numpy()).reshape(shape)
            return replace(fact, tensor=ir.Tensor(array))
        return fact

    def _fold(self, node: ir.Node, found: list[Fact]) -> list[Fact]:
        if nodes.kind(node) == "Constant":
            return [Fact(tensor=ir.convenience.get_const_tensor(node.outputs[0]))]
        tensors = [self.of(value).tensor for value in nodes.operands(node)]
        if (
            node.domain
            or node.op_type in nodes.RANDOM
            # Folding would undo the quantization that the runtime is meant to see.
            or node.op_type == "DequantizeLinear"
            or any(tensor is None or tensor.size > MAX_FOLDED_ELEMENTS for tensor in tensors)
            or any(math.prod(dims.static(f.shape) or ()) > MAX_FOLDED_ELEMENTS for f in found)
            or any(nodes.subgraphs(node))
        ):
            return found
        arrays = [self.array(value) for value in node.inputs]
        contents = tuple(a if a is None else (a.dtype, a.shape, a.tobytes()) for a in arrays)
        key = nodes.signature(node), contents
        if key not in self._computed:
            self._computed[key] = folding.compute(node, arrays, self.opset)
        results = self._computed[key]
        if results is None or any(r.size > MAX_FOLDED_ELEMENTS for r in results):
            return found
        if any(fact.dtype is None or fact.dtype == ir.DataType.STRING for fact in found):
            return found
        return [
            Fact(tensor=ir.Tensor(result.astype(fact.dtype.numpy())))  # type: ignore[union-attr]
            for result, fact in zip(results, found, strict=True)
        ]

    def _visit_graph(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            is_fed = graph is self.model.graph and isinstance(value.type, ir.TensorType)
            shape = self.declared(value) if is_fed else self.unverified(value)
            self.record(value, Fact(value.dtype, shape))
        for node in graph:
            self.visit(node)

    def _name_input_dims(self) -> dict[str, Dim]:
        names = {
            dim.value
            for value in self.model.graph.inputs
            for dim in value.shape or ()
            if isinstance(dim, ir.SymbolicDim) and not PLACEHOLDER.fullmatch(dim.value or "")
        }
        # "past + new" is read as a sum. "past + 1" is not: exports that say so take any length.
        parts = {name: [part.strip() for part in name.split("+")] for name in names if name}
        return {
            name: sum(map(self.symbols.of_input, summands if names >= {*summands} else [name]))
            for name, summands in sorted(parts.items())
        }

    def _resolved(self, entries: Shape | None) -> Shape | None:
        if entries is None or not self.symbols.assumptions:
            return entries
        return tuple(map(self.symbols.resolve, entries))
