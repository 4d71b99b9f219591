"""Make a graph that draws random numbers give the same ones in every run, so it can be compared.

A seed would not do: onnxruntime's generators move on from run to run. Each random node reads a
table of noise instead, which is drawn from the node's name, and the passes keep that name. Only a
temporary copy is changed like this.
"""

import zlib
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, ShapeInferencePass

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.editing.node_builder import NodeBuilder

# A prime, so that the noise does not repeat along an axis.
PERIOD = 65521
RANGE_OPSET, CAST_LIKE_OPSET = 11, 15
FLOAT = ir.DataType.FLOAT


def draws_random(model: ir.Model) -> bool:
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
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
        _Replacement(model, node, iterations).apply()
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


class _Replacement(NodeBuilder):
    def __init__(self, model: ir.Model, node: ir.Node, iterations: Sequence[ir.Value]) -> None:
        assert node.graph is not None
        stem = node.outputs[0].name
        super().__init__(model, node.graph, None, (f"{stem}~{number}" for number in count()))
        self.anchor = self.drawing = node
        self.iterations, self.opset = iterations, model.opset_imports[""]
        self.random = np.random.default_rng(zlib.crc32((node.name or "").encode()))

    def apply(self) -> None:
        for old, new in zip(self.drawing.outputs, self.results(), strict=False):
            self.replace(old, new)
        self.graph.remove(self.drawing, safe=True)

    def results(self) -> list[ir.Value]:
        op, kind, get = self.op, self.drawing.op_type, self.drawing.attributes
        x = nodes.operand(self.drawing, 0)
        shape = op("Shape", x) if x else self.ints(*get.get_ints("shape", ()))
        if kind.startswith("RandomNormal"):
            table = self.random.normal(get.get_float("mean", 0), get.get_float("scale", 1), PERIOD)
            return [self.typed(self.noise(table, shape), x)]
        if kind == "Multinomial":  # The largest of the logits plus Gumbel noise is a fair draw.
            draws = self.ints(get.get_int("sample_size", 1))
            noise = self.noise(self.random.gumbel(size=PERIOD), op("Concat", draws, shape, axis=0))
            chosen = op("ArgMax", op("Add", noise, op("Cast", x, to=FLOAT)), axis=2, keepdims=0)
            return [op("Cast", op("Transpose", chosen), to=get.get_int("dtype", ir.DataType.INT32))]
        table = self.random.uniform(get.get_float("low", 0), get.get_float("high", 1), PERIOD)
        uniform = self.noise(table, shape)
        if kind == "Bernoulli":  # As onnxruntime runs it: x is the chance of a 0, not of a 1.
            return [self.typed(op("Greater", uniform, op("Cast", x, to=FLOAT)), x)]
        if kind == "Dropout":
            ratio = nodes.operand(self.drawing, 1) or self.constant(np.float32(0.5))
            ratio = op("Mul", *(op("Cast", v, to=FLOAT) for v in (ratio, self.drawing.inputs[2])))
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
        dtype = self.drawing.attributes.get_int("dtype")
        if dtype is None and like is not None and self.opset >= CAST_LIKE_OPSET:
            return self.op("CastLike", value, like)
        return self.op("Cast", value, to=dtype or (like and like.dtype) or FLOAT)
