"""Deliberate faults, each of which shows on some inputs only."""

import shutil

import numpy as np
import onnx_ir as ir


def edited(folder, target, fault, file="model.onnx"):
    """A copy of an exported folder, with `fault` applied to one graph."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    model = ir.load(folder / file)
    fault(model)
    ir.save(model, target / file)
    return target


class Builder:
    def __init__(self, graph):
        self.graph = graph

    def __call__(self, op_type, *inputs, **attributes):
        inputs = [item if isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(op_type, inputs, attributes, name=f"fault_{len(self.graph)}")
        node.outputs[0].name = f"{node.name}_{self.graph.name}_{id(node)}"
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, value):
        array = np.array(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self("Constant", value=ir.tensor(array))

    def size(self, value, axis):
        return self("Gather", self("Shape", value), axis)


def named(values, name):
    return next(value for value in values if value.name == name)


def reroute(model, value, make):
    """Give the readers of `value` what `make(builder, value)` computes in its place."""
    uses = list(value.uses())
    new = make(Builder(value.graph), value)
    for node, index in uses:
        node.replace_input_with(index, new)
    model.graph.sort()


def on_input(name, make):
    return lambda model: reroute(model, named(model.graph.inputs, name), make)


def on_output(name, make):
    """`make(builder, value, inputs)` gives the output's new value."""

    def fault(model):
        graph = model.graph
        old = named(graph.outputs, name)
        old.name = f"{name}_before_the_fault"
        new = make(Builder(graph), old, {value.name: value for value in graph.inputs})
        new.name, new.type = name, old.type
        graph.outputs[graph.outputs.index(old)] = new

    return fault


def wrong_when(output, condition, factor=1.01):
    """Scale an output where `condition(builder, inputs)` holds."""

    def make(op, value, inputs):
        return op("Mul", value, op("Where", condition(op, inputs), factor, 1.0))

    return on_output(output, make)


def wrong_scale(factor, branch=None):
    """Scale the scores of the last attention block, in the main graph or in one branch."""

    def fault(model):
        graph = model.graph
        if branch is not None:
            graph = next(n for n in graph if n.op_type == "If").attributes[branch].as_graph()
        softmax = [node for node in graph if node.op_type == "Softmax"][-1]
        softmax.replace_input_with(0, Builder(graph)("Mul", softmax.inputs[0], factor))
        model.graph.sort()

    return fault


def _seen_from(op, mask, reverse):
    return op("Min", op("CumSum", mask, 1, reverse=reverse), 1)


def _span(op, mask):
    return op("Mul", _seen_from(op, mask, 0), _seen_from(op, mask, 1))


# Each of these reads one kind of padding as real tokens, and gets the others right.
ignores_right_padding = on_input(
    "attention_mask", lambda op, m: op("Add", m, op("Sub", 1, _seen_from(op, m, 1)))
)
ignores_left_padding = on_input(
    "attention_mask", lambda op, m: op("Add", m, op("Sub", 1, _seen_from(op, m, 0)))
)
ignores_holes = on_input("attention_mask", _span)
