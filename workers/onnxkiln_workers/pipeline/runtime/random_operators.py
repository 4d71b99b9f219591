"""Make a graph that draws random numbers give the same ones in every run, so it can be compared.

A seed would not do: onnxruntime's generators move on from run to run. Each random node reads a
table of noise instead, which is drawn from the node's name, and the passes keep that name. Only a
temporary copy is changed like this.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, ShapeInferencePass

from onnxkiln_workers.passes.analysis import nodes

# A prime, so that the noise does not repeat along an axis.
PERIOD = 65521
RANGE_OPSET, CAST_LIKE_OPSET = 11, 15
FLOAT = ir.DataType.FLOAT


def draws_random(model: ir.Model) -> bool:
    bodies = [model.graph, *model.functions.values()]
    return any(_is_random(node) for body in bodies for node in body.all_nodes())


def make_repeatable(model: ir.Model) -> bool:
    """Whether there was anything to replace."""
    if not draws_random(model):
        return False
    # As before the passes, so that a node has one name whether or not they ran.
    if model.functions:
        InlinePass()(model)
    NameFixPass()(model)
    if model.opset_imports[""] < RANGE_OPSET:
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        model.graph = ir.from_proto(
            onnx.version_converter.convert_version(proto, RANGE_OPSET)
        ).graph
    if model.opset_imports[""] < CAST_LIKE_OPSET:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node, iterations in list(_random_nodes(model.graph, ())):
        _Replacement(node, iterations, model.opset_imports[""]).apply()
    return True


def _is_random(node: ir.Node) -> bool:
    if nodes.kind(node) != "Dropout":
        return nodes.kind(node) in nodes.RANDOM
    if (training := nodes.operand(node, 2)) is None:
        return False
    source = training.producer()
    if training.is_graph_input() or (
        source and any(a.is_ref() for a in source.attributes.values())
    ):
        return True
    fixed = ir.convenience.get_const_tensor(training)
    return fixed is None or bool(fixed.numpy())


def _random_nodes(
    graph: ir.Graph, iterations: tuple[ir.Value, ...]
) -> Iterator[tuple[ir.Node, tuple[ir.Value, ...]]]:
    """Each with the counters of the loops around it: a loop may draw until it likes the result."""
    for node in graph:
        if _is_random(node):
            yield node, iterations
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                body = attribute.as_graph()
                counter = body.inputs[:1] if nodes.kind(node) == "Loop" else ()
                yield from _random_nodes(body, (*iterations, *counter))


class _Replacement:
    def __init__(self, node: ir.Node, iterations: Sequence[ir.Value], opset: int) -> None:
        self.node, self.iterations, self.opset = node, iterations, opset
        self.random = np.random.default_rng(zlib.crc32((node.name or "").encode()))
        self.added: list[ir.Node] = []

    def apply(self) -> None:
        node, graph = self.node, self.node.graph
        assert graph is not None
        results = self.results()[: len(node.outputs)]
        for old, new in zip(node.outputs, results, strict=True):
            new.name, new.type, new.shape = old.name or new.name, old.type, old.shape
        graph.insert_before(node, self.added)
        ir.convenience.replace_all_uses_with(node.outputs, results, replace_graph_outputs=True)
        graph.remove(node, safe=True)

    def results(self) -> list[ir.Value]:
        op, kind, get = self.op, self.node.op_type, self.node.attributes
        x = nodes.operand(self.node, 0)
        shape = op("Shape", x) if x else self.constant(np.int64(get.get_ints("shape")))
        if kind.startswith("RandomNormal"):
            table = self.random.normal(get.get_float("mean", 0), get.get_float("scale", 1), PERIOD)
            return [self.typed(self.noise(table, shape), x)]
        if kind == "Multinomial":  # The largest of the logits plus Gumbel noise is a fair draw.
            draws = self.constant(np.int64([get.get_int("sample_size", 1)]))
            noise = self.noise(self.random.gumbel(size=PERIOD), op("Concat", draws, shape, axis=0))
            chosen = op("ArgMax", op("Add", noise, op("Cast", x, to=FLOAT)), axis=2, keepdims=0)
            return [op("Cast", op("Transpose", chosen), to=get.get_int("dtype", ir.DataType.INT32))]
        table = self.random.uniform(get.get_float("low", 0), get.get_float("high", 1), PERIOD)
        uniform = self.noise(table, shape)
        if kind == "Bernoulli":  # As onnxruntime runs it: x is the chance of a 0, not of a 1.
            return [self.typed(op("Greater", uniform, op("Cast", x, to=FLOAT)), x)]
        if kind == "Dropout":
            ratio = nodes.operand(self.node, 1) or self.constant(np.float32(0.5))
            ratio = op("Mul", *(op("Cast", v, to=FLOAT) for v in (ratio, self.node.inputs[2])))
            kept = op("Not", op("Less", uniform, ratio))
            share = op("Sub", self.constant(np.float32(1)), ratio)
            return [op("Mul", x, self.typed(op("Div", op("Cast", kept, to=FLOAT), share), x)), kept]
        return [self.typed(uniform, x)]

    def noise(self, table: np.ndarray, shape: ir.Value) -> ir.Value:
        op = self.op
        zero, one, period = (self.constant(np.int64(n)) for n in (0, 1, PERIOD))
        places = op("Range", zero, op("ReduceProd", shape, keepdims=0), one)
        for iteration in self.iterations:
            stride = self.constant(self.random.integers(1, PERIOD))
            places = op("Add", places, op("Mul", iteration, stride))
        drawn = op("Gather", self.constant(np.float32(table)), op("Mod", places, period))
        # To Reshape, a 0 means "as before", unless it is told otherwise.
        return op("Reshape", drawn, shape, **({"allowzero": 1} if self.opset >= 14 else {}))

    def typed(self, value: ir.Value, like: ir.Value | None) -> ir.Value:
        dtype = self.node.attributes.get_int("dtype")
        if dtype is None and like is not None and self.opset >= CAST_LIKE_OPSET:
            return self.op("CastLike", value, like)
        return self.op("Cast", value, to=dtype or (like and like.dtype) or FLOAT)

    def constant(self, content: Any) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.asarray(content)))

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node = ir.node(kind, inputs, attributes)
        node.name = node.outputs[0].name = f"{self.node.outputs[0].name}~{len(self.added)}"
        self.added.append(node)
        return node.outputs[0]
