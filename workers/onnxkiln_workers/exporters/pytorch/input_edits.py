"""Change what a traced graph takes: make an input optional, fix its size, or bound its length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxkiln_workers.exporters.inputs.layout import LONGEST_KEY

_Op = Callable[..., ir.Value]


@dataclass(frozen=True)
class Companion:
    """An input with one value for each token, sample or pixel of another."""

    main: str
    axes: tuple[int, ...]  # of the main input
    default: int | None  # None: each token's place in its row
    dtype: torch.dtype = torch.int64


def make_optional(graph: ir.Graph, name: str, companion: Companion) -> None:
    """Give it an initializer of one value, which the graph spreads over the main input."""
    inputs = {value.name: value for value in graph.inputs}
    if (value := inputs.get(name)) is None:
        return  # The model does not read it.
    assert value.dtype is not None

    def spread(op: _Op) -> ir.Value:
        sizes, given = op("Shape", inputs[companion.main]), value
        if companion.default is None:
            places = op("Range", 0, op("Gather", sizes, 1), 1)
            given = op("Where", op("Less", value, 0), places, value)
        shape = op("Gather", sizes, companion.axes)
        # Expand may give more than the shape; after Reshape, the passes know that it has not.
        return op("Reshape", op("Expand", given, shape), shape)

    _on_entry(graph, value, spread)
    rank, default = len(companion.axes), -1 if companion.default is None else companion.default
    # onnxruntime takes two axes of one name to be equal, and the default's are 1.
    value.shape = ir.Shape([f"{name}_{place}" for place in range(rank)])
    value.const_value = ir.tensor(np.full((1,) * rank, default, value.dtype.numpy()), name=name)
    graph.register_initializer(value)


def fix_image_size(graph: ir.Graph, size: tuple[int, int]) -> None:
    for value in graph.inputs:
        if value.name == "pixel_values" and value.shape is not None:
            value.shape = ir.Shape([*value.shape[:2], *size])


def bound_length(model: ir.Model, longest: int) -> None:
    """Add a zero to the ids that cannot be computed for a longer text, on any provider."""
    (ids,) = (value for value in model.graph.inputs if value.name == "input_ids")

    def guarded(op: _Op) -> ir.Value:
        fits = op("LessOrEqual", op("Gather", op("Shape", ids), -1), longest)
        # Range refuses a step of 0. A Reshape that could fail would be optimized away.
        step = op("Cast", fits, to=int(ir.DataType.INT64))
        zero = op("Range", 0, 1, step, name=f"input_ids may have at most {longest} tokens")
        return op("Add", ids, op("ReduceMax", zero, keepdims=0))

    _on_entry(model.graph, ids, guarded)
    model.metadata_props[LONGEST_KEY] = str(longest)


def _on_entry(graph: ir.Graph, value: ir.Value, build: Callable[[_Op], ir.Value]) -> None:
    """The readers of `value` get what `build` makes. Plain numbers become constants."""
    readers, nodes = list(value.uses()), list[ir.Node]()

    def op(kind: str, *operands: Any, name: str | None = None, **attributes: Any) -> ir.Value:
        inputs = [
            each
            if isinstance(each, ir.Value)
            else op("Constant", value=ir.tensor(np.array(each, np.int64)))
            for each in operands
        ]
        label = f"{value.name}/{kind}_{len(nodes)}"
        nodes.append(ir.node(kind, inputs, attributes, name=name or label))
        nodes[-1].outputs[0].name = f"{label}_output"
        return nodes[-1].outputs[0]

    result = build(op)
    graph.insert_before(graph[0], nodes)
    for node, index in readers:
        node.replace_input_with(index, result)
