"""What is inferred for every size must be what onnxruntime gives at each size."""

import numpy as np
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxkiln_workers.passes.analysis import dims
from onnxkiln_workers.passes.analysis.facts import Facts
from tests.workers.passes.graphs import normal, parse, run, session

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)
polynomials = st.recursive(
    st.integers(-6, 6) | st.sampled_from("abc").map(dims.symbol),
    lambda inner: st.builds(
        lambda x, y, times: x * y if times else x + y, inner, inner, st.booleans()
    ),
    max_leaves=6,
)
points = st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 9)))


@seeded
@given(polynomials, polynomials, points)
def test_arithmetic_agrees_with_integers(x, y, point):
    a, b = dims.substitute(x, point), dims.substitute(y, point)
    assert [dims.substitute(each, point) for each in (x + y, x - y, x * y)] == [a + b, a - b, a * b]
    assert a >= 0 or not dims.never_negative(x)


@seeded
@given(polynomials, polynomials)
def test_division_loses_nothing_and_finds_every_factor(x, y):
    quotient, remainder = dims.divide(x, y)
    assert quotient * y + remainder == x
    assert y == 0 or dims.exact_quotient(x * y, y) == x


BOUNDS = ["zero", "one", "minus_one", "far", "n", "m", "total", "minus_m", "minus_n"]


@seeded
@given(st.sampled_from(BOUNDS), st.sampled_from(BOUNDS), st.integers(0, 3), st.integers(0, 3))
def test_an_inferred_slice_length_is_the_true_one(start, end, n, m):
    proto = parse(
        f"""(float[n] x, float[m] w) => (float[?] y) <int64[1] zero = {{0}}, int64[1] one = {{1}},
            int64[1] minus_one = {{-1}}, int64[1] far = {{9223372036854775807}}> {{
            n = Shape(x)  m = Shape(w)  total = Add(n, m)  minus_m = Neg(m)  minus_n = Neg(n)
            both = Concat<axis = 0>(x, w)  y = Slice(both, {start}, {end}) }}"""
    )
    model = ir.from_proto(proto)
    (length,) = Facts(model).shape(model.graph.outputs[0])
    inferred = dims.substitute(length, {"<n>": n, "<m>": m})
    (y,) = run(session(proto, optimize=False), {"x": normal(n), "w": normal(m)})
    assert not isinstance(inferred, int) or inferred == np.size(y)


def test_the_two_sides_of_a_cut_are_as_long_as_the_whole_wherever_it_falls():
    model = ir.from_proto(
        parse(
            """(float[n] x, int64[1] at, int64[1] other) => (float[?] y, float[?] z)
            <int64[1] zero = {0}> {
            n = Shape(x)  head = Slice(x, zero, at)  tail = Slice(x, at, n)
            rest = Slice(x, other, n)
            y = Concat<axis = 0>(head, tail)  z = Concat<axis = 0>(head, rest) }"""
        )
    )
    whole, rejoined, apart = map(Facts(model).shape, (model.graph.inputs[0], *model.graph.outputs))
    assert rejoined == whole != apart


def test_a_rank_that_the_graph_computes_is_a_constant():
    model = ir.from_proto(parse("(float[n, m] x) => (int64 y) { s = Shape(x)  y = Size(s) }"))
    assert Facts(model).scalar(model.graph.outputs[0]) == 2
