"""What the terminal and the Markdown say of a lower precision."""

import re

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.report import FileEntry, Requirements
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.model_card import model_card
from onnxkiln_workers.reporting.summary import summarize
from tests.service.scripted.scripted_figures import generation
from tests.service.scripted.scripted_figures import report as fp32_report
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


@pytest.mark.parametrize("show", SHOWN.values(), ids=SHOWN)
def test_it_shows_a_generation_on_both_sides(show):
    report = fp32_report()
    assert "first token" not in show(report)
    report.benchmark.generation = generation()
    text = show(report)
    assert "32 new tokens after a prompt of 128 tokens" in text
    assert all(figure in text for figure in ("40.0 ms", "50.0", "80.0 ms", "25.0"))


def test_a_failed_check_shows_its_figures_without_a_benchmark():
    failed = lowered_report(cosine=0.9, benchmark=None, files=[], candidates=[])
    assert "mean_cosine 0.9 (at least 0.995) FAILED" in summarize(failed, None)
    markdown = render("a/b", failed, [], KilnError(ErrorCode.ACCURACY_FAILED, "Too far."))
    assert "### onnxkiln failed" in markdown
    assert "| mean\\_cosine | **failed** | 0.9 | at least 0.995 |" in markdown


def test_the_summary_names_the_oldest_release():
    assert "onnxruntime 1.30 or later" in summarize(of_a_graph(fp32_report()), None)


def of_a_graph(report):
    report.source.format, report.source.task = "onnx", "unknown"
    report.requires = Requirements(provider="cpu", opsets={}, min_onnxruntime="1.30")
    report.usage = "import onnxruntime"
    return report


@pytest.mark.parametrize("show", [*SHOWN.values(), model_card], ids=[*SHOWN, "card"])
def test_an_onnx_source_is_set_against_its_input_graph_alone(show):
    text = show(of_a_graph(lowered_report()))
    assert "Compared with the input graph on 200" in text
    assert re.search("(over|beside) the input graph", text)
    assert not re.search("pytorch|export|optimum|unknown|passed in fp32", text, re.IGNORECASE)
    unlowered = show(of_a_graph(fp32_report()))
    assert "precision unchanged" in unlowered and "fp32" not in unlowered


@pytest.mark.parametrize("show", SHOWN.values(), ids=SHOWN)
def test_a_block_that_came_fused_is_explained_and_an_untimed_artifact_has_a_size(show):
    report = fp32_report(benchmark=None, files=[FileEntry(path="a", size_bytes=2500, sha256="")])
    blocks = report.graphs[0].attention
    blocks[0] = blocks[0].model_copy(update={"reason": "It came fused."})
    text = show(report).replace("*", "")
    assert "3 of 4 blocks fused" in text and "1 fused: It came fused." in text
    assert "2.5 kB" in text and "Speed-up" not in text
