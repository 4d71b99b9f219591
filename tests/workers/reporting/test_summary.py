"""What the terminal and the Markdown say of a lower precision."""

import pytest

from onnxkiln.cli.markdown import render
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.reporting.summary import summarize
from tests.workers.reporting.lower_precision import lowered_report

SHOWN = {
    "terminal": lambda report: summarize(report, None, reused_from="first"),
    "markdown": lambda report: render("a/b", report, [], None, None, "first").replace("\\", ""),
}


@pytest.mark.parametrize("show", SHOWN.values(), ids=SHOWN)
def test_it_shows_accuracy_layers_candidates_reuse_and_what_ran_on_the_cpu(show):
    text = show(lowered_report())
    for expected in (
        "on 200 built-in samples, held apart from the 100 that calibration saw",
        "mean_cosine 0.9971 (at least 0.995)",
        "1 in int8 (30% of the weights), 7 in fp32 (70% of the weights)",
        "kept-0 in fp32: It is sensitive.",
        "2 more are kept above int8",
        "mean_cosine 0.99499 (at least 0.995)",
        "It is less accurate.",
        "did not run",
        "Test GPU",
        "2 Gather, 1 Cast",
        "the run of job first",
    ):
        assert expected in text


def test_a_failed_check_shows_its_figures_without_a_benchmark():
    failed = lowered_report(cosine=0.9, benchmark=None, files=[], candidates=[])
    assert "mean_cosine 0.9 (at least 0.995) FAILED" in summarize(failed, None)
    markdown = render("a/b", failed, [], KilnError(ErrorCode.ACCURACY_FAILED, "Too far."))
    assert "### onnxkiln failed" in markdown
    assert "| mean\\_cosine | **failed** | 0.9 | at least 0.995 |" in markdown
