"""The default bounds on labels, where the fp32 model itself can hardly decide."""

import numpy as np
import onnx
import pytest

from onnxkiln_workers.exporters.bundle.accuracy import AccuracySet, Reading, Trial
from onnxkiln_workers.exporters.bundle.cases import Case
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.inputs.bounds import bounds_of
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.reporting.captions import against_bounds, basis
from onnxkiln_workers.targets import CPU
from tests.workers.passes.graphs import parse
from tests.workers.reporting.lower_precision import lowered_report

# Logits in fp32, and the candidate's.
SURE = ([9, 0, 0, 0, 0],) * 2
TIE_KEPT = ([9, 8.98, 0, 0, 0],) * 2
TIE_LOST = [9, 8.98, 0, 0, 0], [8.98, 9, 0, 0, 0]
CLEAR_LOST = [9, 8.5, 0, 0, 0], [8.5, 9, 0, 0, 0]
NEITHER = [9, 8.98, 0, 0, 0], [9, 8.98, 9.1, 0, 0]
FLAT_LOST = [0.02, 0.01, 0, 0, 0], [0.01, 0.02, 0, 0, 0]


def judged(folder, answers, precision="int8", labels="one", **named):
    """Each graph gives one of its two inputs as the logits."""
    for side in ("theirs", "ours"):
        (folder / side).mkdir()
        text = (
            f"(float[b, n] theirs, float[b, n] ours) => (float[b, n] y) {{ y = Identity({side}) }}"
        )
        onnx.save(parse(text), folder / side / "model.onnx")
    theirs, ours = (np.float32(side) for side in zip(*answers, strict=True))
    trials = [Trial(Case("logits", {"theirs": theirs, "ours": ours}))]
    bounds = bounds_of("labels", "a classifier", precision, named)
    reading = Reading("labels", "pooled", ("y",), labels)
    samples = AccuracySet(reading, bounds, [trials], [], [], len(answers), 0, "request")
    graphs = (Graph("model.onnx", "model", ()),)
    return AccuracyCheck(samples, folder / "theirs", graphs, CPU, folder).judge(folder / "ours")[0]


def missed(accuracy):
    assert accuracy.passed == all(result.passed for result in accuracy.results)
    return {result.metric for result in accuracy.results if not result.passed}


def test_lost_ties_do_not_fail_a_model_and_the_report_says_so(tmp_path):
    accuracy = judged(tmp_path, [SURE] * 90 + [TIE_KEPT] * 6 + [TIE_LOST] * 4)

    assert (missed(accuracy), accuracy.ties) == (set(), 10)
    assert against_bounds(accuracy)[:2] == [
        "label_agreement 0.96 (at least 0.91)",
        "agreement_beyond_ties 1 (at least 0.99)",
    ]
    assert "10 of the 100 answers nearly tied" in basis(accuracy, lowered_report().source)
    # The released client knows no other names here.
    assert [each.metric for each in accuracy.metrics] == ["label_agreement", "probability_shift"]


@pytest.mark.parametrize(
    ("answers", "metric"),
    [
        ([SURE] * 78 + [TIE_KEPT] * 20 + [CLEAR_LOST] * 2, "agreement_beyond_ties"),
        ([SURE] * 98 + [NEITHER] * 2, "agreement_beyond_ties"),
        ([FLAT_LOST] * 100, "agreement_beyond_ties"),
        ([SURE] * 80 + [TIE_LOST] * 20, "label_agreement"),
        ([SURE] * 99 + [(TIE_KEPT[0], [np.nan] * 5)], "agreement_beyond_ties"),
    ],
    ids=["clear answers", "a label outside the tie", "small logits", "every tie", "not finite"],
)
def test_a_damaged_model_still_fails(answers, metric, tmp_path):
    assert metric in missed(judged(tmp_path, answers))


@pytest.mark.parametrize("request_", [{"label_agreement": 0.99}, {"precision": "fp16"}], ids=str)
def test_a_named_bound_and_fp16_count_every_label(request_, tmp_path):
    accuracy = judged(tmp_path, [SURE] * 96 + [TIE_LOST] * 4, **request_)
    assert (missed(accuracy), accuracy.beyond_ties) == ({"label_agreement"}, None)


def test_a_lower_named_bound_is_not_overruled(tmp_path):
    assert judged(tmp_path, [SURE] * 96 + [CLEAR_LOST] * 4, label_agreement=0.9).passed


@pytest.mark.parametrize(("logit", "passes"), [(0.02, True), (0.5, False)])
def test_with_several_labels_a_tie_is_a_logit_near_zero(logit, passes, tmp_path):
    answers = [([5, -5],) * 2] * 97 + [([5, logit], [5, -logit])] * 3
    assert judged(tmp_path, answers, labels="any").passed == passes
