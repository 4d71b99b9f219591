"""Each value's type and symbolic shape, and the elements of the small ones.

Exports compute their shapes at run time (`Shape`, `Gather`, `Concat`, `Where`), which general
shape inference gives up on. Here short integer vectors are followed element by element instead.
Only the inputs' ranks and fixed sizes are taken at their word: exporters leave wrong annotations
elsewhere, and give one name to axes that need not be equal.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import helper

from onnxkiln_workers.passes.analysis import dims, nodes, shape_rules, size_rules
from onnxkiln_workers.passes.analysis.symbols import Equation, Symbols
from onnxkiln_workers.passes.analysis.table import Fact, FactTable, HeadHint

# Larger tensors are weights or masks: computing them here would cost time and grow the file.
MAX_FOLDED_ELEMENTS = 8192
# Each round may reveal equalities that the one before could not see; real graphs need two.
MAX_ROUNDS = 5
_IR_VERSION = 10
_CACHE = "onnxkiln.facts"  # in a model's `meta`, which is never saved


class Facts(FactTable):
    def __init__(
        self, model: ir.Model, symbols: Symbols | None = None, hint: HeadHint | None = None
    ) -> None:
        cache = model.meta.get(_CACHE, _Cache())
        super().__init__(model, symbols or Symbols(), hint, cache.caches)
        self._computed, self._required = cache.computed, cache.required
        self._scopes = {model.graph: self.symbols}
        # The facts that hold for every feed, if these do not.
        self.certain = self
        self._visit_graph(model.graph)
        for each in self._scopes.values():
            each.learns = False  # A node that a pass adds may be gone again.

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Within it, sizes are also equal where this subgraph requires it."""
        outer = self.symbols
        self.symbols = self._scopes.get(graph, outer)
        try:
            yield
        finally:
            self.symbols = outer

    def assuming_equal_dims(self, hint: HeadHint | None = None, by_name: bool = False) -> Facts:
        """The facts if sizes that meet are equal, or even those of one name; see `Symbols`.

        They serve to recognise a pattern. What replaces it must hold by the `certain` facts.
        """
        if hint or by_name:  # The caller may add to what a hint says, so those facts are not kept.
            return self._with_equal_dims(hint, by_name)
        return self._without_hint if self.symbols.ambiguities else self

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

    @cached_property
    def _without_hint(self) -> Facts:
        return self._with_equal_dims(None)

    def _with_equal_dims(self, hint: HeadHint | None, by_name: bool = False) -> Facts:
        symbols = Symbols(assumes_equal=True, believes_names=by_name)
        for _ in range(MAX_ROUNDS):
            before = symbols.assumptions
            facts = Facts(self.model, symbols, hint)
            if symbols.assumptions == before:
                break
        symbols.assumes_equal, facts.certain = False, self
        return facts

    def _fold(self, node: ir.Node, found: list[Fact]) -> list[Fact]:
        if nodes.kind(node) == "Constant":
            # onnx-ir reads every form, but its type check takes a quarter of all inference.
            stored = nodes.attribute(node, "value")
            return [Fact(tensor=stored or ir.convenience.get_const_tensor(node.outputs[0]))]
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
        key = nodes.signature(node), self.opset, contents
        if key not in self._computed:
            self._computed[key] = _compute(node, arrays, self.opset)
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
        if self.symbols.learns and graph not in self._scopes:
            self._scopes[graph] = self.symbols.inside()
        with self.inside(graph):
            for value in graph.inputs:
                is_fed = graph is self.model.graph and isinstance(value.type, ir.TensorType)
                shape = self.fed(value) if is_fed else self.unverified(value)
                self.record(value, Fact(value.dtype, shape))
            if not self.symbols.believes_names:
                self.symbols.recall(self._required.get(graph, ()))
            if self.symbols.learns:
                self._required[graph] = self.symbols.equations
            for node in graph:
                self.visit(node)


@dataclass
class _Cache:
    caches: Collection[str] = ()  # the inputs that are layers of a KV cache
    # What each graph required of its inputs. It still holds when a pass has removed the reason.
    required: dict[ir.Graph, list[Equation]] = field(default_factory=dict)
    structure: object = None
    facts: Facts | None = None
    computed: dict[Hashable, list[np.ndarray] | None] = field(default_factory=dict)


@contextmanager
def sharing_facts(model: ir.Model, caches: Collection[str]) -> Iterator[None]:
    """Within it, `facts_of` infers again only after a change, and a constant is folded once."""
    model.meta[_CACHE] = _Cache(caches)
    try:
        yield
    finally:
        del model.meta[_CACHE]


def facts_of(model: ir.Model) -> Facts:
    cache = model.meta.get(_CACHE, _Cache())
    # Compared, so that no pass has to own up to each of its edits.
    structure = [
        (dict(model.opset_imports), [str(value.shape) for value in model.graph.inputs]),
        *((n, n.op_type, n.inputs, dict(n.attributes)) for n in model.graph.all_nodes()),
    ]
    if cache.facts is None or structure != cache.structure:
        cache.structure, cache.facts = structure, Facts(model)
    return cache.facts


def forget_facts(model: ir.Model) -> None:
    """A new node may be gone again before the graph is compared, and still be named in them."""
    model.meta.get(_CACHE, _Cache()).facts = None


def _compute(
    node: ir.Node, arrays: Sequence[np.ndarray | None], opset: int
) -> list[np.ndarray] | None:
    """The node's outputs from the kernel that would run it, or None if there is none."""
    feed = {f"x{i}": array for i, array in enumerate(arrays) if array is not None}
    names = [f"x{i}" if array is not None else "" for i, array in enumerate(arrays)]
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    proto = helper.make_node(node.op_type, names, outputs)
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    inputs = [
        helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    model = helper.make_model(
        helper.make_graph(
            [proto], "one", inputs, [*map(helper.make_empty_tensor_value_info, outputs)]
        ),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=_IR_VERSION,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        results = session.run(None, feed)
    except Exception:  # Its errors share no other base; a node that it cannot compute stays.
        return None
    return results if all(isinstance(result, np.ndarray) for result in results) else None
