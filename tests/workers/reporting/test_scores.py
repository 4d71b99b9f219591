"""Scores in the summary, the Markdown and the model card."""

from onnxkiln_workers.reporting import markdown
from onnxkiln_workers.reporting.captions import candidate_cells
from onnxkiln_workers.reporting.summary import summarize
from tests.workers.reporting.lower_precision import lowered_report, scored


def test_each_score_is_told_with_its_bound():
    report = lowered_report()
    scored(report.accuracy, "the column '*a*'")

    assert (
        "Scores     Scored on 150 samples by the column '*a*'; before is the fp32 export.\n"
        "           accuracy 0.9200 -> 0.9133 (worse by 0.006667, at most 0.01)\n"
        "           f1 0.9000 -> 0.8800 (worse by 0.02, at most 0.01) FAILED\n"
    ) in summarize(report, None)
    text = markdown.render("a/b", report, (), None)
    assert r"by the column '\*a\*'" in text
    assert "| Macro F1 | 0.9000 | 0.8800 | 0.02 | at most 0.01 | **failed** |" in text


def test_a_score_without_a_bound_has_no_verdict():
    report = lowered_report()
    scored(report.accuracy, bound=None)
    scored(report.candidates[0].accuracy, bound=None)

    assert "f1 0.9000 -> 0.8800\n" in summarize(report, None)
    assert "| Macro F1 | 0.9000 | 0.8800 | 0.02 |\n" in markdown.render("a/b", report, (), None)
    assert candidate_cells(report.candidates[0])[3].endswith(", accuracy 0.9200 -> 0.9133")
