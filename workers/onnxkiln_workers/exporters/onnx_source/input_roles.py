"""What each input of an unknown graph is for, from its name, its type and where it flows."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln_workers.exporters.bundle.manifest import Input, Meaning
from onnxkiln_workers.passes.analysis.nodes import BROADCASTING

# Operators that hand an input's values on, give or take an offset.
FORWARDING = {
    *("Add", "Cast", "Concat", "Div", "Expand", "Flatten", "Identity", "Mul", "Pad", "Reshape"),
    *("Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze"),
}
CACHE_NAME = re.compile(r"past|(^|[._])(k|v|kv|key|value)_?cache|^cache", re.IGNORECASE)
# Sizes that images, spectrograms and sounds commonly have, for when the graph gives no hint.
COMMON_SIZES = (224, 256, 384, 128, 64, 32, 512, 3000, 16000)
MAX_SIZE_HINTS, MAX_SIDE = 12, 1100
MAX_FIXED_SIZES, MAX_FIXED_SIZE = 6, 16384


def inputs_of(model: ir.Model) -> tuple[Input, ...]:
    """Those that a caller must feed."""
    return tuple(_input(model, v) for v in model.graph.inputs if not v.is_initializer())


def _input(model: ir.Model, value: ir.Value) -> Input:
    name, dims, kind = value.name or "", _dims(value), value.type
    if kind is None or kind.dtype is None:
        raise ValueError(f"its input {name!r} has no type")
    inner = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
    dtype, uses = kind.dtype.numpy(), list(_uses(model, value))
    tables = [size for node, index in uses if (size := _table_size(model, node, index))]
    meaning = _meaning(name.lower(), dtype, dims, bool(tables))
    twins = [v for v in model.graph.outputs if v.name == name.replace("past_key_values", "present")]
    if meaning == "cache" and twins:
        dims = _filled(dims, _dims(twins[0]))
    for node, index in uses:
        if node.op_type == "Conv" and index == 0 and len(dims) == len(_dims(node.inputs[1])) > 2:
            channels = _dims(node.inputs[1])[1]
            if isinstance(channels, int) and not isinstance(dims[1], int):
                dims = (dims[0], channels * node.attributes.get_int("group", 1), *dims[2:])
    return Input(
        name,
        meaning,
        dtype.name,
        dims,
        table=min(tables, default=None),
        is_sound=len(dims) == 2 and meaning == "data" and any(n.op_type == "Conv" for n, _ in uses),
        is_sequence=isinstance(inner, ir.SequenceType),
        is_optional=inner is not kind,
        has_any_rank=value.shape is None,
    )


def extents_of(model: ir.Model, inputs: Iterable[Input]) -> list[int]:
    """A graph that cuts its input into patches adds a table with a row for each patch, so the
    input's size is the table's length, or its root, times the stride of the convolutions.
    """
    strides, rows = [1], set()
    for node in model.graph.all_nodes():
        if node.op_type == "Conv" and len(strides) < 4:
            strides.append(strides[-1] * (node.attributes.get_ints("strides") or [1])[-1])
        for value in node.inputs if node.op_type in ("Add", "Gather", "Slice") else ():
            dims = _dims(value) if _constant(value) is not None else ()
            if len(dims) in (2, 3) and isinstance(dims[-2], int) and dims[-2] > 3:
                rows.add(dims[-2])
    square = any(item.meaning == "data" and len(item.dims) >= 4 for item in inputs)
    hints = [
        stride * (math.isqrt(count) if square else count)
        for stride in reversed(strides[1:])
        for count in sorted(rows)
    ]
    sizes = dict.fromkeys([*list(dict.fromkeys(hints))[:MAX_SIZE_HINTS], *COMMON_SIZES])
    return [size for size in sizes if not square or size <= MAX_SIDE]


def fixed_sizes_of(model: ir.Model) -> list[int]:
    """Those in targets, leading axes first, then those of the constants that an input meets.

    A trace can write its own length or batch there, though the inputs are declared dynamic.
    """
    met: list[Any] = []
    for node, _ in (use for value in model.graph.inputs for use in _uses(model, value)):
        if node.op_type in (*BROADCASTING, "Concat", "Gemm", "MatMul"):
            constants = [value for value in node.inputs if _constant(value) is not None]
            met += [size for value in constants for size in _dims(value) if size not in met]
    found: list[tuple[int, int]] = []
    for node in all_nodes(model):
        if node.op_type in ("Reshape", "Expand") and len(node.inputs) > 1:
            found += enumerate(_fixed_parts(node.inputs[1]))
    in_targets = list(dict.fromkeys(size for _, size in sorted(found) if size > 1))
    sizes = dict.fromkeys([*in_targets[:MAX_FIXED_SIZES], *met[:MAX_FIXED_SIZES]])
    return [size for size in sizes if 1 < size <= MAX_FIXED_SIZE]


def _fixed_parts(target: ir.Value | None) -> list[int]:
    """A shape's sizes, with 0 for a part that is computed."""
    if target is None:
        return []
    if (tensor := _constant(target)) is not None:
        return tensor.numpy().ravel().tolist()
    producer = target.producer()
    if producer is None or producer.op_type not in ("Concat", "Unsqueeze"):
        return [0]
    parts = producer.inputs if producer.op_type == "Concat" else producer.inputs[:1]
    return [size for part in parts for size in _fixed_parts(part)]


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Those in branches and local functions too."""
    inner = [node for function in model.functions.values() for node in function.all_nodes()]
    return [*model.graph.all_nodes(), *inner]


def _meaning(name: str, dtype: np.dtype, dims: tuple, indexes_a_table: bool) -> Meaning:
    if dtype.kind == "b":
        return "flag" if all(size == 1 for size in dims) else "mask"
    if "mask" in name and len(dims) > 1:
        return "mask"
    if dtype.kind not in "iu":
        return "cache" if CACHE_NAME.search(name) and len(dims) > 2 else "data"
    if "position" in name:
        return "positions"
    if indexes_a_table or re.search("ids|token", name):
        return "ids"
    if dtype.itemsize == 1 and len(dims) > 2:
        return "data"  # pixels
    return "mask" if len(dims) > 1 else "lengths"


def _dims(value: ir.Value | None) -> tuple[int | str | None, ...]:
    if value is None:
        return ()
    shape: Any = value.shape
    if shape is None and (tensor := _constant(value)) is not None:
        shape = tensor.shape
    sizes = (size if isinstance(size, int) else size.value for size in shape or ())
    return tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _filled(dims: tuple, twin: tuple) -> tuple:
    """A cache's head count and size, where only the matching output declares them."""
    if len(dims) != 4 or len(twin) != 4:
        return dims
    return tuple(
        twin[axis] if axis in (1, 3) and isinstance(twin[axis], int) else size
        for axis, size in enumerate(dims)
    )


def _uses(model: ir.Model, value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Where the values end up, also inside branches and local functions."""
    pending, seen = [value], {value}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            onward: list[ir.Value] = []
            if function := model.functions.get(node.op_identifier()):
                onward = list(function.inputs[index : index + 1])
            elif node.op_type in FORWARDING:
                onward = list(node.outputs)
            pending += [item for item in onward if item not in seen]
            seen.update(onward)


def _table_size(model: ir.Model, node: ir.Node, index: int) -> int | None:
    if node.op_type != "Gather" or index != 1 or node.inputs[0] is None:
        return None
    dims = _dims(_origin(model, node.inputs[0]))
    axis = node.attributes.get_int("axis", 0) if dims else 0
    size = dims[axis] if dims else None
    return size if isinstance(size, int) else None


def _origin(model: ir.Model, value: ir.Value) -> ir.Value:
    """The weight behind a function's argument, a Cast or a dequantization."""
    if _dims(value):
        return value
    producer = value.producer()
    if producer is not None and producer.op_type in ("Cast", "Identity", "DequantizeLinear"):
        return _origin(model, producer.inputs[0])  # type: ignore[arg-type]
    for identifier, function in model.functions.items():
        if value in function.inputs:
            index = function.inputs.index(value)
            for node in all_nodes(model):
                given = node.inputs[index] if index < len(node.inputs) else None
                if node.op_identifier() == identifier and given is not None:
                    return _origin(model, given)
    return value
