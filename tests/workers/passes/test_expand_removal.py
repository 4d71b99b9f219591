import numpy as np
import pytest

from tests.workers.passes.graphs import apply, ints, nodes_of, normal, parse, rewrite

ALONE = ["expand-removal"]
SHAPE_3_2 = "<int64[2] s = {3, 2}>"
XY = {"x": normal(1, 2), "y": normal(3, 2)}

REMOVED = {
    "a constant target, left operand": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = Sub(e, y) }",
        XY,
    ),
    "a constant target, right operand": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = Div(y, e) }",
        XY,
    ),
    "a target read off the other operand": (
        "(float[1,2] x, float[n,2] y) => (float[n,2] z) "
        "{ s = Shape(y) e = Expand(x, s) z = Add(e, y) }",
        XY,
    ),
    "a fed target, from the Expand's annotated shape": (
        "(float[1,2] x, float[n,2] y, int64[2] s) => (float[?,?] z) <float[n,2] e> "
        "{ e = Expand(x, s) z = Add(e, y) }",
        XY | {"s": ints(3, 2)},
    ),
    "a fed target, from the operator's annotated shape": (
        "(float[1,2] x, float[n,2] y, int64[2] s) => (float[n,2] z) "
        "{ e = Expand(x, s) z = Add(e, y) }",
        XY | {"s": ints(3, 2)},
    ),
    "PyTorch's spelling of -1, through an embedding": (
        """(float[b,n,2] y) => (float[b,n,2] z)
        <int64 zero = {0}, int64 one = {1}, int64[1] minus = {-1}, int64[2] ones = {1, 1},
         float[4,2] table = {1, 2, 3, 4, 5, 6, 7, 8}> {
            size = Shape(y)  n = Gather(size, one)  b = Shape<end = 1>(y)
            wanted = Concat<axis = 0>(b, minus)  open = Equal(wanted, minus)
            s = Where(open, ones, wanted)  positions = Range(zero, n, one)
            e = Expand(positions, s)  shifted = Add(e, one)
            rows = Gather(table, shifted)  z = Add(y, rows) }""",
        {"y": normal(5, 3, 2)},
    ),
    "a mask, through Cast and Not into Where": (
        """(int64[1,2] x, float[n,2] y) => (float[n,2] z) <float low = {-9}> {
            s = Shape(y)  e = Expand(x, s)  c = Cast<to = 9>(e)
            h = Not(c)  z = Where(h, low, y) }""",
        {"x": ints([0, 1]), "y": normal(3, 2)},
    ),
    **{
        f"through Neg into {op}": (
            f"(float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} "
            f"{{ e = Expand(x, s) n = Neg(e) z = {op}(n, y) }}",
            XY,
        )
        for op in ("Min", "Max")
    },
    "Mod keeps fmod": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = Mod<fmod = 1>(e, y) }",
        {"x": -np.abs(normal(1, 2)) - 3, "y": np.abs(normal(3, 2))},
    ),
    "BitShift keeps its direction": (
        f"(uint8[1,2] x, uint8[3,2] y) => (uint8[3,2] z) {SHAPE_3_2} "
        '{ e = Expand(x, s) z = BitShift<direction = "RIGHT">(e, y) }',
        {"x": np.full((1, 2), 64, np.uint8), "y": np.arange(6, dtype=np.uint8).reshape(3, 2)},
    ),
    "PRelu's slope": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = PRelu(y, e) }",
        XY,
    ),
    "the batch of a MatMul": (
        "(float[1,3,2] x, float[n,2,4] y) => (float[n,3,4] z) <int64[2] ones = {1, 1}> "
        "{ n = Shape<end = 1>(y) s = Concat<axis = 0>(n, ones) e = Expand(x, s) z = MatMul(e, y) }",
        {"x": normal(1, 3, 2), "y": normal(5, 2, 4)},
    ),
    "a size of 0 that the other operand has too": (
        "(float[1,2] x, float[0,2] y) => (float[0,2] z) <int64[2] s = {0, 2}> "
        "{ e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(1, 2), "y": normal(0, 2)},
    ),
}

ONE_KEPT = {
    "the target raises the rank": (
        "(float[2] x, float[2] y) => (float[1,1,2] z) <int64[3] s = {1, 1, 2}> "
        "{ e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(2), "y": normal(2, seed=1)},
    ),
    "two unnamed sizes are not equal": (
        "(float[?,2] x, float[?,2] y, int64[2] s) => (float[?,2] z) <float[?,2] e> "
        "{ e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(1, 2), "y": normal(1, 2, seed=1), "s": ints(3, 2)},
    ),
    "PRelu's input does not broadcast": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = PRelu(e, y) }",
        XY,
    ),
    "a caller may feed another target": (
        "(float[1,2] x, float[n,2] y, int64[2] s) => (float[n,2] z) <int64[2] s = {1, 2}> "
        "{ e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(1, 2), "y": normal(1, 2, seed=1), "s": ints(3, 2)},
    ),
    "each of two relies on the other": (
        f"(float[1,2] x, float[1,2] y) => (float[3,2] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) f = Expand(y, s) z = Add(e, f) }",
        {"x": normal(1, 2), "y": normal(1, 2, seed=1)},
    ),
    "both operands are the same Expand": (
        f"(float[1,2] x) => (float[3,2] z) {SHAPE_3_2} {{ e = Expand(x, s) z = Mul(e, e) }}",
        XY,
    ),
    "it is a graph output": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z, float[3,2] e) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = Add(e, y) }",
        XY,
    ),
    "a second reader needs the copies": (
        f"(float[1,2] x, float[3,2] y) => (float[3,2] z, float[1,1] w) {SHAPE_3_2} "
        "{ e = Expand(x, s) z = Add(e, y) w = ReduceSum(e) }",
        XY,
    ),
    "a size of 0 that only the target has": (
        "(float[1,2] x, float[1,2] y) => (float[0,2] z) <int64[2] s = {0, 2}> "
        "{ e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(1, 2), "y": normal(1, 2)},
    ),
    "a name written on a computed size that is another": (
        "(float[1,2] x, float[n,2] y, float[m,2] w) => (float[n,2] z) <float[n,2] e> "
        "{ s = Shape(w) e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(1, 2), "y": normal(1, 2), "w": normal(3, 2)},
    ),
    "a name that is seen to stand for two sizes": (
        "(float[1,2] x, float[n,2] y, float[m,2] w, int64[2] s) => (float[n,2] z, float[n,2] v) "
        "{ v = Neg(w) e = Expand(x, s) z = Add(e, y) }",
        {"x": normal(1, 2), "y": normal(1, 2), "w": normal(3, 2), "s": ints(3, 2)},
    ),
}


@pytest.mark.parametrize("case", REMOVED)
def test_an_expand_that_broadcasting_repeats_is_removed(case):
    text, feed = REMOVED[case]
    result, report = rewrite(parse(text), [feed], ALONE)
    assert not nodes_of(result, "Expand")
    assert [decision.removed for decision in report.expands] == [True]


@pytest.mark.parametrize("passes", [ALONE, ["clean-up", *ALONE]])
@pytest.mark.parametrize("case", ONE_KEPT)
def test_an_expand_that_matters_is_kept_with_a_reason(case, passes):
    text, feed = ONE_KEPT[case]
    result, report = rewrite(parse(text), [feed], passes, optimize=False)
    assert len(nodes_of(result, "Expand")) == 1
    (kept,) = (decision for decision in report.expands if not decision.removed)
    assert kept.reason.endswith(".")


def test_a_reader_that_broadcasts_bypasses_an_expand_that_stays():
    result, _ = apply(parse(ONE_KEPT["a second reader needs the copies"][0]), ALONE)
    assert [value.name for value in nodes_of(result, "Add")[0].inputs] == ["x", "y"]


def test_an_expand_moves_down_to_the_reader_that_needs_it():
    model = parse(
        f"(int64[1,2] x) => (float[1,1] z) {SHAPE_3_2} "
        "{ e = Expand(x, s) c = Cast<to = 1>(e) n = Neg(c) z = ReduceSum(n) }"
    )
    result, report = rewrite(model, [{"x": ints([1, 2])}], ALONE)
    assert [node.op_type for node in result.graph.node] == ["Cast", "Neg", "Expand", "ReduceSum"]
    assert report.expands[0].reason == "ReduceSum needs its input at full size."


def test_the_expand_before_an_attention_bias_stays():
    model = parse(
        """(float[b,s,8] x, float[b,1,1,s] m) => (float[b,s,8] z) <int64[2] ones = {1, 1}> {
            n = Shape<start = 1, end = 2>(x)  target = Concat<axis = 0>(ones, n, n)
            e = Expand(m, target)
            z = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", e) }"""
    )
    result, _ = rewrite(model, [{"x": normal(2, 3, 8), "m": normal(2, 1, 1, 3)}], ALONE)
    assert len(nodes_of(result, "Expand")) == 1


def test_expands_inside_branches_are_removed_and_reported_by_branch():
    model = parse(
        f"""(bool c, float[1,2] x, float[3,2] y) => (float[3,2] z) {SHAPE_3_2} {{
            z = If(c) <then_branch = a () => (float[3,2] t) {{ e = Expand(x, s) t = Add(e, y) }},
                       else_branch = b () => (float[3,2] u) {{ u = Expand(x, s) }}> }}"""
    )
    _, report = rewrite(model, [XY | {"c": np.array(flag)} for flag in (True, False)], ALONE)
    found = {decision.branch: decision.removed for decision in report.expands}
    assert found == {"then_branch": True, "else_branch": False}
