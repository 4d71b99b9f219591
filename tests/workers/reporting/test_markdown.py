import html
import re

import pytest
from markdown_it import MarkdownIt

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.gates import Gates
from onnxkiln_workers.reporting.gates import judge
from onnxkiln_workers.reporting.markdown import render
from tests.service.scripted.scripted_figures import attention, benchmark, report
from tests.workers.reporting.lower_precision import lowered_report


def rendered(text):
    """A page with the text in every place that takes foreign text."""
    whole = lowered_report(
        foreign=text,
        model_id=text,
        cpu=text,
        notes=[text],
        graphs=attention(1, 1, reason=text),
        benchmark=benchmark(**{" ".join(text.split()): (5, 0.1)}),
    )
    gates = judge(Gates(min_speedup=9), whole)
    markdown = render(text, whole, gates, KilnError(ErrorCode.EXPORT_FAILED, text), None, text)
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)> <!--",
        "[a](https://example.com) ![b](c) www.example.com",
        "a | b \\| c \\",
        "x\n\n# heading\n- item\r\n/close",
        "`code` **bold** _it_ ~~no~~ $x$ &amp; #",
        "@everyone #12 !34",
    ],
)
def test_foreign_text_stays_text(text):
    page = rendered(text)
    assert re.findall("<[^>]*>", page) == re.findall("<[^>]*>", rendered("harmless"))
    shown = html.unescape(page)
    assert shown.replace("\u2060", "").count(" ".join(text.split())) >= 6
    assert not re.search(r"@\w|[#!]\d|://|www\.", shown)


def test_it_shows_the_verdict_the_gates_and_the_figures():
    whole = report(commit="0123456789")
    markdown = render("a/b", whole, judge(Gates(min_speedup=1.5), whole), None, "http://kiln/ui")
    for expected in (
        "### onnxkiln passed: a/b",
        "| min\\_speedup | passed | The speed-up on 'single' is 2.00x",
        "commit 01234567",
        "3 of 4 blocks fused",
        "| single | 10.00 ms | 5.00 ms | 2.00x (1.96 to 2.04) |",
        "(<http://kiln/ui>)",
    ):
        assert expected in markdown
