"""Fuse root-mean-square normalisation.

    before                                               after
    weight * (x * (1 / Sqrt(ReduceMean(x ** 2) + eps)))  RMSNormalization(x, weight)

The search starts at the mean and accepts any spelling of the square and of the inverse root.
For an onnxruntime without opset 23 it becomes that runtime's SimplifiedLayerNormalization.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts, facts_of
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.editing.builder import editing
from onnxkiln_workers.passes.options import Outcome, PassOptions


@dataclass(frozen=True)
class Norm:
    source: ir.Value
    epsilon: float
    width: int
    weight: ir.Value | None
    result: ir.Value


def fuse_rms_norms(model: ir.Model, options: PassOptions) -> Outcome:
    outcome = Outcome()
    if not nodes.holds(model, "ReduceMean"):
        return outcome
    facts = facts_of(model)
    is_modern = not opset.obstacle(facts, options.target)
    if not is_modern and not options.target.takes_older_forms:
        return outcome
    kind = "RMSNormalization" if is_modern else "SimplifiedLayerNormalization"
    with editing(facts) as builders:
        for builder in builders:
            for mean in builder.find("ReduceMean"):
                if (norm := _recognise(facts, mean)) is not None:
                    if is_modern:
                        opset.raise_to(facts)
                    weight = norm.weight or builder.constant(np.ones(norm.width, np.float32))
                    fused = builder.op(kind, norm.source, weight, epsilon=norm.epsilon)
                    builder.replace(norm.result, fused)
                    outcome.changes["norms fused"] += 1
    return outcome


def _recognise(facts: Facts, mean: ir.Node) -> Norm | None:
    source = _base_of_square(facts, mean.inputs[0])
    shape = facts.shape(source)
    if source is None or not shape or not isinstance(shape[-1], int) or _is_centred(source):
        return None
    over_last_axis = facts.argument(mean, "axes", 1) in ((-1,), (len(shape) - 1,))
    if not over_last_axis or not nodes.attribute(mean, "keepdims", 1):
        return None
    if facts.dtype(source) != ir.DataType.FLOAT:
        return None
    add = _next(facts, mean.outputs[0])
    if add is None or nodes.kind(add) != "Add":
        return None
    epsilon = next((e for value in add.inputs if (e := facts.scalar(value)) is not None), None)
    result = _divided_by_root(facts, source, add.outputs[0])
    if epsilon is None or result is None or facts.shape(result) != shape:
        return None
    if (scaled := _next(facts, result)) is not None and nodes.kind(scaled) == "Mul":
        for weight in nodes.operands(scaled):
            if facts.shape(weight) == shape[-1:] and facts.of(weight).tensor is not None:
                return Norm(source, epsilon, shape[-1], weight, scaled.outputs[0])
    return Norm(source, epsilon, shape[-1], None, result)


def _base_of_square(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    if (power := nodes.made_by(value, "Pow")) and facts.scalar(power.inputs[1]) == 2:
        return facts.unchanged_from(power.inputs[0])
    if (times := nodes.made_by(value, "Mul")) and times.inputs[0] is times.inputs[1]:
        return facts.unchanged_from(times.inputs[0])
    return None


def _is_centred(value: ir.Value) -> bool:
    """`x - mean(x)` makes it a layer norm, which onnxruntime fuses whole when it loads."""
    difference = nodes.made_by(value, "Sub")
    return difference is not None and nodes.made_by(difference.inputs[1], "ReduceMean") is not None


def _divided_by_root(facts: Facts, source: ir.Value, variance: ir.Value) -> ir.Value | None:
    """Follow the variance while it is raised to powers, up to where it meets the source."""
    value, exponent = variance, 1.0
    while (node := _next(facts, value)) is not None:
        kind, inputs = nodes.kind(node), [facts.unchanged_from(each) for each in node.inputs]
        if kind == "Mul" and exponent == -0.5 and {*inputs} == {source, value}:
            return node.outputs[0]
        if kind == "Div" and exponent == 0.5 and inputs == [source, value]:
            return node.outputs[0]
        if kind == "Sqrt":
            exponent /= 2
        elif kind == "Reciprocal" or (kind == "Div" and facts.scalar(inputs[0]) == 1):
            exponent = -exponent
        elif kind == "Pow" and (power := facts.scalar(inputs[1])) is not None:
            exponent *= power
        else:
            return None
        value = node.outputs[0]
    return None


def _next(facts: Facts, value: ir.Value) -> ir.Node | None:
    node = nodes.only_reader(value)
    while node is not None and facts.passes_through(node):
        node = nodes.only_reader(node.outputs[0])
    return node if node is not None and node.graph is value.graph else None
