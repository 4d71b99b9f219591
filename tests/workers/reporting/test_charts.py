from itertools import combinations
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxkiln_workers.reporting.captions import EXPORT, measured
from onnxkiln_workers.reporting.charts import plot_candidates
from tests.lowered import candidate, result


def drawn(*candidates):
    return ElementTree.fromstring(plot_candidates(candidates, EXPORT))


def find(svg, kind):
    return svg.findall(f".//*[@class='{kind}']")


def dot(svg, state):
    [[circle]] = (find(group, "dot") for group in find(svg, f"point {state}"))
    return float(circle.get("cx").rstrip("%")), float(circle.get("cy"))


@pytest.mark.parametrize(
    ("metric", "bound", "values"),
    [("mean_cosine", 0.99, (1, 0.995, 0.98)), ("kl_divergence", 0.1, (0, 0.05, 0.2))],
)
def test_faster_is_right_better_is_up_and_the_bound_lies_to_scale(metric, bound, values):
    exact, good, bad = (result(value, metric, bound) for value in values)
    svg = drawn(
        candidate("fp32", 1, exact),
        candidate("int8", 2, good, delivered=True),
        candidate("int4", 4, bad),
    )
    (x0, y0), (x1, y1), (x2, y2) = (dot(svg, state) for state in ("passed", "delivered", "failed"))
    line = float(find(svg, "bound")[0].get("y1"))
    assert x0 < x1 and x2 - x0 == pytest.approx(3 * (x1 - x0), abs=0.1)
    assert y0 < y1 and [line - y0, y2 - y0] == pytest.approx([2 * (y1 - y0), 4 * (y1 - y0)])
    assert len(find(svg, "ring")) == len(find(find(svg, "point delivered")[0], "ring")) == 1


def test_a_candidate_without_figures_is_named_and_not_drawn():
    absent = [candidate("fp16", 2, result(None)), candidate("int4")]
    svg = drawn(candidate("fp32", 1, result(1)), *absent)
    assert len(find(svg, "dot")) == 1
    assert find(svg, "missing")[0].text == "No figures to draw for fp16, int4."
    assert plot_candidates(absent, EXPORT) is None


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.floats(0.05, 40), st.floats(-1, 1.0000001)), min_size=1, max_size=4),
    st.floats(0, 1),
)
def test_every_point_is_inside_the_plot_and_no_label_covers_another(figures, bound):
    svg = drawn(*(candidate("int8", x, result(y, bound=bound)) for x, y in figures))
    height = float(svg.get("height"))
    for circle in find(svg, "dot"):
        assert (
            0 < float(circle.get("cx").rstrip("%")) < 100 and 0 < float(circle.get("cy")) < height
        )
    labels = [(float(e.get("x").rstrip("%")), float(e.get("y"))) for e in find(svg, "name")]
    assert len(labels) == len(figures) and all(0 < y < height for _, y in labels)
    assert all(abs(a - c) > 20 or abs(b - d) > 12 for (a, b), (c, d) in combinations(labels, 2))


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.998149, "0.9981"), (0.994996, "0.994996"), (0.995, "0.995"), (None, "not finite")],
)
def test_a_figure_is_never_rounded_onto_its_bound(value, text):
    assert measured(result(value)) == text
