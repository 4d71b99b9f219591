"""The list of Expands agrees with what the passes say they did."""

from onnxkiln_workers.contract.graphs import EXPANDS_REMOVED
from onnxkiln_workers.reporting.findings import describe_expands
from tests.workers.passes.graphs import apply, parse

PASSES = ["clean-up", "expand-removal"]


def test_an_expand_that_one_pass_adds_and_another_removes_is_listed():
    model = parse(
        """(bool[1,2] m, float[1,2] x, float[3,2] y) => (float[3,2] z, float[3,2] kept)
        <int64[2] s = {3, 2}, int64[2] times = {3, 1}> {
            t = Tile(m, times)  e = Expand(x, s)  z = Where(t, e, y)
            n = Neg(x)  kept = Expand(n, s) }"""
    )
    _, report = apply(model, PASSES)
    assert report.passes[1].changes[EXPANDS_REMOVED] == 2
    assert describe_expands(report) == "2 of 3 removed; passes had added 1"


def test_an_expand_that_clean_up_removes_is_put_down_to_it():
    model = parse(
        """(float[1,2] x, float[3,2] y) => (float[3,2] z) <int64[2] s = {3, 2}> {
            unread = Expand(y, s)  e = Expand(x, s)  z = Add(e, y) }"""
    )
    _, report = apply(model, PASSES)
    assert report.passes[1].changes[EXPANDS_REMOVED] == 1
    assert describe_expands(report) == "2 of 2 removed, 1 of them by other passes"
