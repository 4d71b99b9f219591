"""Random shapes, symbolic sizes and all nineteen operators, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.workers.passes.graphs import nodes_of, rewrite

OPERATORS = {
    **dict.fromkeys("Add Sub Mul Div Pow PRelu".split(), (np.float32, {})),
    **dict.fromkeys("Equal Greater GreaterOrEqual Less LessOrEqual".split(), (np.int32, {})),
    **dict.fromkeys("And Or Xor".split(), (np.bool_, {})),
    **dict.fromkeys("BitwiseAnd BitwiseOr BitwiseXor".split(), (np.int32, {})),
    "Mod": (np.int32, {"fmod": 1}),
    "BitShift": (np.uint8, {"direction": "LEFT"}),
}
GIVE_BOOL = ("Equal", "Greater", "Less")


@st.composite
def cases(draw):
    """Sizes that broadcast, and how each tensor declares them: fixed, named or unnamed."""
    full = draw(st.lists(st.sampled_from([1, 2, 3, 3, 0]), max_size=3))

    def tensor(name):
        sizes, declared = [], []
        for axis in range(draw(st.integers(0, len(full))), len(full)):
            size = draw(st.sampled_from([full[axis], 1]))
            shared = f"n{axis}" if size == full[axis] else f"{name}{axis}"
            sizes.append(size)
            declared.append(draw(st.sampled_from([size, shared, shared, None])))
        return tuple(sizes), declared

    source = draw(st.sampled_from(["constant", "shape", "fed"]))
    return {name: tensor(name) for name in "xyt"}, source, draw(st.booleans())


def build(op, tensors, source, expand_left):
    dtype, attributes = OPERATORS[op]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    if op == "PRelu":  # its first operand must have the whole shape
        whole = np.broadcast_shapes(*(sizes for sizes, _ in tensors.values()))
        tensors = tensors | {"t" if expand_left else "y": (whole, list(whole))}
    random = np.random.default_rng(0)
    low = 0 if dtype is np.bool_ else 1
    feed = {n: random.integers(low, low + 2, s).astype(dtype) for n, (s, _) in tensors.items()}
    if op in ("Mod", "PRelu"):
        feed["x" if expand_left else "y"] *= -5
    inputs = [helper.make_tensor_value_info(n, code, d) for n, (_, d) in tensors.items()]
    target = np.array(tensors["t"][0], np.int64)
    nodes = [helper.make_node("Shape", ["t"], ["s"])] if source == "shape" else []
    weights = [numpy_helper.from_array(target, "s")] if source == "constant" else []
    if source == "fed":
        inputs.append(helper.make_tensor_value_info("s", 7, [len(target)]))
        feed["s"] = target
    nodes += [
        helper.make_node("Expand", ["x", "s"], ["e"]),
        helper.make_node(op, ["e", "y"] if expand_left else ["y", "e"], ["z"], **attributes),
    ]
    rank = max(len(sizes) for sizes, _ in tensors.values())
    output = helper.make_tensor_value_info(
        "z", 9 if op.startswith(GIVE_BOOL) else code, [None] * rank
    )
    graph = helper.make_graph(nodes, "g", inputs, [output], weights)
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed, tensors


def must_go(op, tensors, source, expand_left):
    """The rule, stated apart from the pass: each target size is 1, x's or y's.

    Axes of one name on two inputs may still differ, so only fixed sizes count.
    """
    x, y, (sizes, declared) = tensors["x"][1], tensors["y"][1], tensors["t"]
    target = list(sizes) if source == "constant" else declared
    if source == "fed" or len(target) > max(len(x), len(y)) or (op == "PRelu" and expand_left):
        return False
    return all(
        isinstance(size, int) and size in (1, *x[::-1][i : i + 1], *y[::-1][i : i + 1])
        for i, size in enumerate(reversed(target))
    )


@pytest.mark.parametrize("op", OPERATORS)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(case=cases())
def test_rank_shape_type_values_and_attributes_are_kept(op, case):
    tensors, source, expand_left = case
    model, feed, tensors = build(op, tensors, source, expand_left)
    feed = {name: np.asarray(value) for name, value in feed.items()}
    result, _ = rewrite(model, [feed], ["expand-removal"], tolerance=0, optimize=False)
    assert result.graph.node[-1].attribute == model.graph.node[-1].attribute
    if must_go(op, tensors, source, expand_left):
        assert not nodes_of(result, "Expand")
