"""Samples in the form, and lower precisions on the pages, as a browser without scripts has them."""

import json
import re
import subprocess

import pytest

from onnxkiln.dashboard.form import BLANK
from onnxkiln_workers.contract.samples import SampleFile
from tests.lowered import check, lowered, missed, result
from tests.service.dashboard.staged import a_report
from tests.workers.reporting.lower_precision import scored
from tests.workers.samples.files import grain, image_file, zipped

TYPED = {**BLANK, "model_id": "test/model", "precision": "int8", "accuracy.mean_cosine": "0.9"}
NOTHING_CHOSEN = [("files", ("", b"", "application/octet-stream"))]


def post(stage, files=NOTHING_CHOSEN, **fields):
    return stage.service.http.post("/", data=TYPED | fields, files=files)


def request_of(stage, response):
    return stage.service.job(response.headers["location"].rpartition("/")[2])["request"]


def test_pasted_texts_and_a_file_of_them_make_the_same_request(stage):
    pasted = request_of(stage, post(stage, samples="Één.\r\nTwo."))
    table = "Text;row\r\nÉén.;1\r\nTwo.;0\r\n".encode("utf-16")
    assert request_of(stage, post(stage, [("files", ("saved.csv", table))])) == pasted
    assert pasted["samples"] and pasted["accuracy"] == {"mean_cosine": 0.9}
    assert request_of(stage, post(stage))["samples"] is None


def test_an_uploads_id_follows_its_class_folders_however_it_is_sent(stage):
    first, second = image_file(grain(2, 2)), image_file(grain(3, 3))
    pets = {"cat/a.png": first, "dog/b.png": second}
    bound = {"accuracy.max_score_drop": "0.01"}
    request = request_of(stage, post(stage, [("files", ("pets.zip", zipped(pets)))], **bound))
    assert request["accuracy"]["max_score_drop"] == 0.01

    def upload(files):
        sent = [("files", file) for file in files.items()]
        return stage.service.http.post("/samples", files=sent).json()["id"]

    assert upload(pets) == request["samples"] != upload({"cat/a.png": first, "owl/b.png": second})


def test_a_job_and_a_comparison_show_the_scores(stage):
    report = lowered(a_report())
    plain = stage.succeeded(report=report, precision="auto")
    scored(report.accuracy, "the column '<b>'")
    scored(report.candidates[0].accuracy)
    job = stage.succeeded(report=report, precision="auto", force=True)

    page = stage.words(f"/ui/jobs/{job}")
    assert "Scored on 150 samples by the column '<b>'; before is the fp32 export." in page
    assert "Accuracy 0.9200 0.9133 0.006667 at most 0.01 Passed" in page
    assert "Macro F1 0.9000 0.8800 0.02 at most 0.01 Failed" in page
    assert "Accuracy 0.9133 · Macro F1 0.8800" in page
    assert "Macro F1 \N{EN DASH} 0.8800 (from 0.9000)" in stage.words(
        "/ui/compare", job=[plain, job]
    )


def test_a_job_says_how_its_samples_were_read_and_that_built_in_ones_calibrated(stage):
    report = lowered(a_report())
    report.accuracy.source, report.accuracy.calibration_built_in = "request", 20
    report.accuracy.sample_file = SampleFile(columns=["<b>"], left_out={"no_text": 2})
    page = stage.words(f"/ui/jobs/{stage.succeeded(report=report, precision='auto')}")
    assert "the 32 that calibration saw (12 supplied, 20 built-in)" in page
    assert "from the column '<b>'. 2 rows were left out: 2 without text." in page


def test_a_refused_file_starts_nothing_and_keeps_what_was_typed(stage):
    page = post(stage, [("files", ("empty.txt", b""))], model_id="test/refused").text
    assert re.findall(r'id="([\w.]+)-mistake"', page) == ["files"]
    assert 'value="0.9"' in page and 'value="int8" selected' in page
    assert stage.service.http.get("/jobs", params={"q": "test/refused"}).json()["jobs"] == []


def test_editing_a_job_keeps_its_samples_and_says_when_they_are_gone(stage):
    job_id = stage.service.submit("test/model", samples=["One.", "Two.", "Three."])
    assert "Use the 3 samples already uploaded" in stage.words("/", edit=job_id)
    page = post(stage, upload="0" * 64).text
    assert re.findall(r'id="([\w.]+)-mistake"', page) == ["files"] and 'id="kept"' not in page


def test_the_curl_line_runs_with_more_text_than_one_argument_may_hold(stage):
    texts = "\n".join(f"It's $(line) {number}: {'word ' * 200}." for number in range(200))
    command = stage.service.http.post("/ui/command", data=TYPED | {"samples": texts}).json()
    answer = subprocess.check_output(["sh"], input=command["command"], text=True)
    assert json.loads(answer)["request"] == request_of(stage, post(stage, samples=texts))


@pytest.mark.parametrize("source", ["built-in", "request"])
def test_a_lowered_job_shows_its_check_its_layers_and_its_candidates(stage, source):
    report = lowered(a_report())
    report.accuracy.source, report.machine.gpu = source, "Some GPU"
    page = stage.words(f"/ui/jobs/{stage.succeeded(report=report, precision='auto')}")
    for shown in (
        "Mean cosine 0.9981 at least 0.995 48 Passed",
        "held apart from the 32 that calibration saw",
        "int8 2 layers 90.0% of the weights",
        "1 kept at a higher precision",
        "fp32 100 Sensitive: words",
        "Failed. It missed a bound. Mean cosine 0.9712",
        "No figures to draw for fp16.",
        "1 node fell back to the CPU They did not run on Some GPU",
    ):
        assert shown in page
    assert ("Your own data judges better" in page) == (source == "built-in")
    assert "matches PyTorch" not in page


def test_a_job_that_failed_the_check_shows_the_figures_and_offers_no_download(stage):
    job_id = stage.failed("accuracy_failed", "Too far off.", missed(a_report()), precision="auto")
    page = stage.words(f"/ui/jobs/{job_id}")
    assert "Mean cosine 0.99 at least 0.995 48 Failed Lowest cosine not finite" in page
    assert "int8, failed" in page and "Download" not in page


def test_comparing_sets_each_metric_beside_the_others(stage):
    other = lowered(a_report())
    other.accuracy = check(result(0.97, bound=0.9), source="request")
    low, lower, plain = (stage.succeeded(report=r) for r in (lowered(a_report()), other, None))
    page = stage.words("/ui/compare", job=[low, lower])
    assert "Mean cosine 0.9981 (at least 0.995) 0.97 (at least 0.9)" in page
    assert "Samples judged 48, built in 48, supplied" in page
    assert "Precision fp32 int8 Mean cosine \N{EN DASH} 0.9981" in stage.words(
        "/ui/compare", job=[plain, low]
    )


def test_history_keeps_other_bounds_and_samples_apart(stage):
    for fields in ({}, {"force": True}, {"accuracy": {"mean_cosine": 0.9}}, {"samples": ["One."]}):
        stage.succeeded("test/bounds", lowered(a_report()), precision="auto", **fields)
    page = stage.words("/ui/history", model="test/bounds")
    assert page.count("fill-mask, auto on CPU") == 3
    assert "CPU, mean cosine 0.9" in page and "auto (int8)" in page
