"""Axes, and the plot of `auto`'s candidates, in which up and to the right is always better.

Horizontal positions are percentages, so the plot fits any width and its text keeps its size.
Colours are attributes, which a page's style sheet overrides by class.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from onnxkiln_workers.contract.accuracy import MetricResult
from onnxkiln_workers.contract.measurements import Interval
from onnxkiln_workers.contract.report import Candidate
from onnxkiln_workers.reporting.captions import (
    METRIC_LABELS,
    TIMES,
    Reference,
    allowed,
    measured,
    outcome,
    ratio,
)

_LEFT, _RIGHT = 18, 90  # Percent. The vertical axis has its labels inside the left margin.
_TOP, _BOTTOM, _HEIGHT = 72, 272, 346  # Pixels.
_LINE = 14  # The height of a line of text.
_LABEL_WIDTH = 30  # Percent: the longest label, on a phone.
_COLOURS = {"delivered": "#b8490f", "passed": "#68675f", "failed": "#b92626"}
_MUTED, _GRID = "#68675f", "#e5e4e0"


@dataclass(frozen=True)
class _Point:
    candidate: Candidate
    speedup: Interval
    main: MetricResult
    value: float


class Axis:
    """Maps values onto `start` to `end`, between about five round ticks that enclose them."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / 4
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        self.ticks = [index * step for index in range(first, last + 1)]
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        part = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self._start + part * (self._end - self._start), 2)


def plot_candidates(
    candidates: Sequence[Candidate], reference: Reference, width: str = "640"
) -> str | None:
    """An SVG document; None if no candidate has both of its figures."""
    points = [point for candidate in candidates if (point := _point(candidate))]
    if not points:
        return None
    main = points[0].main
    speeds = [end for point in points for end in (point.speedup.low, point.speedup.high)]
    across = Axis([1, *speeds], _LEFT, _RIGHT)
    # With the perfect value on it, the axis never magnifies mere rounding.
    perfect, ends = (1, (_BOTTOM, _TOP)) if main.limit == "min" else (0, (_TOP, _BOTTOM))
    values = [perfect, main.bound, *(point.value for point in points)]
    up = Axis([round(value, 6) for value in values], *ends)

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=width, height=str(_HEIGHT))
    svg.attrib |= {"class": "chart candidates", "role": "img", "fill": _MUTED}
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "11"}
    svg.attrib["aria-label"] = f"Speed against accuracy. {' '.join(map(_account, points))}"
    _add(svg, "rect", "paper", width="100%", height="100%", fill="#ffffff")
    _draw_axes(svg, across, up, main, reference)
    labels: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: up(point.value)):
        _draw_point(svg, point, across, up, labels)
    if missing := [one.precision for one in candidates if not _point(one)]:
        words = f"No figures to draw for {', '.join(missing)}."
        _add(svg, "text", "missing", words, x=8, y=_HEIGHT - 8)
    return tostring(svg, encoding="unicode")


def _point(candidate: Candidate) -> _Point | None:
    if not (candidate.speedup and candidate.accuracy and candidate.accuracy.metrics):
        return None
    main = candidate.accuracy.metrics[0]
    return None if main.value is None else _Point(candidate, candidate.speedup, main, main.value)


def _account(point: _Point) -> str:
    return (
        f"{point.candidate.precision}, {outcome(point.candidate)}: "
        f"{ratio(point.speedup.value)}, "
        f"{METRIC_LABELS[point.main.metric]} {measured(point.main)}."
    )


def _draw_axes(
    svg: Element, across: Axis, up: Axis, main: MetricResult, reference: Reference
) -> None:
    _add(svg, "text", "axis", f"{METRIC_LABELS[main.metric]}; up is better", x=8, y=18)
    for tick in up.ticks:
        _add(svg, "line", "grid", x1="14%", x2="99%", y1=up(tick), y2=up(tick), stroke=_GRID)
        _add(svg, "text", "tick", f"{tick:.7g}", x="13%", y=up(tick) + 4, text_anchor="end")
    for tick in across.ticks:
        _centred(svg, "tick", f"{tick:g}{TIMES}", across(tick), _BOTTOM + 30)
    _centred(svg, "axis", f"Speed-up over {reference.speed}", (_LEFT + _RIGHT) / 2, _BOTTOM + 46)

    y, dashed = up(main.bound), {"stroke": _COLOURS["failed"], "stroke_dasharray": "5 4"}
    _add(svg, "line", "bound", x1="14%", x2="99%", y1=y, y2=y, **dashed)
    # Its label is a legend, where no point can lie on it.
    _add(svg, "line", "bound-key", x1=8, x2=31, y1=30, y2=30, **dashed)
    _add(svg, "text", "axis", f"The bound: {allowed(main)}", x=37, y=34)


def _draw_point(
    svg: Element, point: _Point, across: Axis, up: Axis, labels: list[tuple[float, float]]
) -> None:
    state, x, y = outcome(point.candidate), across(point.speedup.value), up(point.value)
    colour = _COLOURS[state]
    group = _add(svg, "g", f"point {state}", color=colour, fill="currentColor")
    SubElement(group, "title").text = _account(point)
    ends = {"x1": f"{across(point.speedup.low)}%", "x2": f"{across(point.speedup.high)}%"}
    _add(group, "line", "interval", y1=y, y2=y, stroke="currentColor", **ends)
    dot = {"cx": f"{x}%", "cy": y, "stroke": "currentColor", "stroke_width": 1.5}
    _add(group, "circle", "dot", r=4, fill="none" if state == "failed" else "currentColor", **dot)
    if state == "delivered":
        _add(group, "circle", "ring", r=8, fill="none", **dot)

    def is_free(line: float) -> bool:
        return all(abs(x - a) >= _LABEL_WIDTH or abs(line - b) >= _LINE for a, b in labels)

    lines = [y - 12, *(y + 20 + _LINE * below for below in range(len(labels) * 2))]
    labels.append((x, next(filter(is_free, lines), y - 12)))
    words = point.candidate.precision + ("" if state == "passed" else f", {state}")
    _centred(group, "name", words, min(x, 100 - _LABEL_WIDTH / 2), labels[-1][1])


def _centred(parent: Element, kind: str, text: str, percent: float, y: float) -> None:
    _add(parent, "text", kind, text, x=f"{percent}%", y=round(y, 2), text_anchor="middle")


def _add(parent: Element, tag: str, kind: str, text: str = "", /, **attributes: object) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, {"class": kind, **named})
    element.text = text
    return element
