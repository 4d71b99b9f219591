"""What is known of each value, and the questions that rules and passes ask of it."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.dims import Dim, Shape
from onnxkiln_workers.passes.analysis.symbols import Symbols

# A vector of sizes has one entry per axis, or two (pads).
MAX_SIZES = 16
# Names that tools write on any dynamic axis, and so say nothing about equality.
PLACEHOLDER = re.compile(r"[^a-z]*|none|null|unk|unknown|dyn|dynamic|any", re.IGNORECASE)
_SIZE_TYPES = (*nodes.INTEGERS, ir.DataType.BOOL)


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


class FactTable:
    def __init__(
        self, model: ir.Model, symbols: Symbols, hint: HeadHint | None, caches: Collection[str]
    ) -> None:
        self.model, self.symbols, self.hint = model, symbols, hint
        # Where a symbol that no input carries first shows: (value, index, is it an element?).
        self.origins: dict[str, tuple[ir.Value, int, bool]] = {}
        self._caches = caches
        self._known: dict[ir.Value, Fact] = {}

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

    def rank(self, value: ir.Value | None) -> int:
        """0 also where it is not known."""
        return len(self.of(value).shape or ())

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

    def record(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact = self._complete(value, fact)
        for is_element, entries in ((False, fact.shape), (True, fact.sizes)):
            for index, dim in enumerate(entries or ()):
                if name := dims.lone_symbol(dim):
                    self.origins.setdefault(name, (value, index, is_element))

    def fed(self, value: ir.Value) -> Shape | None:
        """An input's shape. Nothing holds a caller to an axis's name, so each has its own size.

        The exception is a cache, whose layers come from one call: those declared alike are alike.
        """
        if value.shape is None:
            return None
        owner = str(value.shape) if value.name in self._caches else value.name

        def size(axis: int, dim: int | ir.SymbolicDim) -> Dim:
            if isinstance(dim, int) and dim >= 0:
                return dim
            if PLACEHOLDER.fullmatch(str(dim)):
                return self.symbols.of_input(f"{value.name} {axis}")
            return self.symbols.of_input(
                str(dim) if self.symbols.believes_names else f"{owner} {axis}"
            )

        return tuple(size(*each) for each in enumerate(value.shape))

    @cached_property
    def input_dims(self) -> dict[str, Dim]:
        """The size behind each name of the inputs' axes, unless it may stand for several."""
        named = defaultdict(list)
        for value in self.model.graph.inputs:
            for dim, size in zip(value.shape or (), self.fed(value) or (), strict=True):
                if not PLACEHOLDER.fullmatch(str(dim)):
                    named[str(dim)].append(size)
        assumes = self.symbols.assumes_equal
        return {name: own[0] for name, own in named.items() if assumes or len({*own}) == 1}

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
        """A value that only its annotation describes: its rank and, if assumed, its sizes."""
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        self.symbols.ambiguities += 1
        if self.symbols.assumes_equal:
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

    def _resolved(self, entries: Shape | None) -> Shape | None:
        if entries is None or not self.symbols.assumptions:
            return entries
        return tuple(map(self.symbols.resolve, entries))
