"""The history, Models and Compare, on jobs that are put into each state."""

import re
from itertools import count

import pytest

from onnxkiln.dashboard.figures import MINUS, NOTHING
from onnxkiln.dashboard.pages.history import MODELS_PER_PAGE
from onnxkiln_workers.contract.report import FileEntry
from onnxkiln_workers.reporting.captions import TIMES
from tests.service.dashboard.phone import unreadable_cells
from tests.service.dashboard.staged import a_report

GATE = {"max_regression": 0.05}
_models = count()


def timed(commit, ms=20, long_ms=None, **fields):
    """The speed-up stays what it is, as when a model gains layers."""
    report = a_report(1.58, commit=commit * 40, **fields)
    [single] = report.benchmark.workloads
    long = single.model_copy(deep=True)
    long.workload = long.workload.model_copy(update={"name": "long", "lengths": [512]})
    for result, median in ((single, ms), (long, long_ms or 4 * ms)):
        interval = result.optimized.p50_ms
        interval.value, interval.low, interval.high = median, 0.98 * median, 1.02 * median
    report.benchmark.workloads.append(long)
    return report


def disagreeing(stage, model, commit, **fields):
    report = a_report(commit=commit * 40, error=0.5)
    return stage.failed("parity_failed", "The logits differ.", report, model, **fields)


@pytest.fixture
def model():
    return f"acme/reranker-{next(_models)}"


def history(stage, model):
    return stage.service.http.get("/ui/history", params={"model": model}).text


def predecessors(stage, model):
    links = re.findall(r"/ui/compare\?job=(\w+)&amp;job=(\w+)", history(stage, model))
    return {job: previous for previous, job in links}


def on_models(stage, model):
    """What Models says of the model with the latest job."""
    return stage.words("/ui/history").partition(model.replace("/", "/ "))[2].split("acme/")[0]


def test_a_revision_that_doubles_its_latency_shows_it_and_names_the_gate(stage, model):
    for commit, ms in [("1", 20), ("2", 20), ("3", 40)]:
        stage.succeeded(model, timed(commit, ms), gates=GATE)
    words = stage.words("/ui/history", model=model)
    assert f"Missed a gate 40.0 ms +100.0% 160 ms +100.0% 1.58{TIMES}" in words
    assert "33333333: 40.0 ms, missed max_regression" in words
    assert "The newest revision, 33333333 : Missed max_regression. The change in" in words
    assert history(stage, model).count('<circle class="missed"') == 4  # One in each chart.
    assert "Missed max_regression." in on_models(stage, model)


def test_a_failed_revision_is_listed_with_its_reason_until_a_newer_one_passes(stage, model):
    stage.succeeded(model, timed("1"))
    bad = disagreeing(stage, model, "2")
    good = stage.succeeded(model, timed("1"), force=True)
    words = stage.words("/ui/history", model=model)
    assert "2 revisions" in words and f"22222222 {bad[:8]} Failed" in words
    for shown in (words, on_models(stage, model)):
        assert "Parity failed. The logits differ." in shown
    assert TIMES not in on_models(stage, model)
    fixed = stage.succeeded(model, timed("3"))
    assert "Failed" not in on_models(stage, model)
    assert predecessors(stage, model)[fixed] == good


def test_models_tells_of_other_options_that_failed_on_the_newest_revision(stage, model):
    disagreeing(stage, model, "1", target="onnx")
    stage.succeeded(model, timed("1"))
    assert "fp32 on CPU, for onnx : Parity failed." in on_models(stage, model)


def test_a_failure_that_says_nothing_of_a_revision_hides_no_result(stage, model):
    stage.succeeded(model, timed("1"))
    stage.failed("revision_not_found", "No such commit.", model_id=model, revision="f" * 40)
    stage.failed("out_of_memory", "Killed.", model_id=model, revision="1" * 40)
    assert "Succeeded" in on_models(stage, model)
    stage.failed("hub_unreachable", "No answer.", model_id=model)
    assert "Hub unreachable. No answer." in on_models(stage, model)
    stage.succeeded(model, timed("2"))
    words = stage.words("/ui/history", model=model)
    assert "2 revisions" in words and "newest revision" not in words
    assert all(reason in words for reason in ("No such commit.", "Killed.", "No answer."))


def test_the_predecessor_is_the_earlier_revision_and_not_the_earlier_job(stage, model):
    _, two, three, one_again = (stage.succeeded(model, timed(c, 10 * int(c))) for c in "1231")
    assert predecessors(stage, model) == {two: one_again, three: two}


def test_ids_that_differ_in_letter_case_have_one_history(stage, model):
    first, second = stage.succeeded(model.title(), timed("1")), stage.succeeded(model, timed("2"))
    assert predecessors(stage, model.upper()) == {second: first}
    assert stage.words("/ui/history").lower().count(f" {model.partition('/')[2]} ") == 1


def test_a_mistyped_id_is_no_model_but_one_that_became_private_stays(stage, model):
    for name in (model, "acme/mistyped"):
        stage.failed("model_private", "The Hub does not say which.", model_id=name)
    assert "not found or private" in stage.words("/", q="acme/mistyped")
    stage.succeeded(model, timed("1"))
    stage.failed("model_private", "The token has expired.", model_id=model)
    assert "Not found or private. The token has expired." in on_models(stage, model)
    assert "mistyped" not in stage.words("/ui/history")


def test_models_has_pages_that_reach_every_model(stage):
    names = [f"paged/model-{number}" for number in range(MODELS_PER_PAGE + 1)]
    for name in names:
        stage.succeeded(name)
    first = stage.service.http.get("/ui/history").text
    second = stage.service.http.get(re.search(r'href="(\S+)">Older', first)[1]).text
    listed = [re.findall(r"model=paged%2F([\w-]+)", page) for page in (first, second)]
    assert [f"paged/{name}" for page in listed for name in page] == names[::-1]
    assert len(listed[0]) == MODELS_PER_PAGE


def test_a_comparison_shows_the_size_that_a_size_gate_judges(stage, model):
    report = timed("1")
    report.files.append(FileEntry(path="model.onnx", size_bytes=76_000_000, sha256="0"))
    both = [stage.succeeded(model, report, force=True) for _ in "AB"]
    words = stage.words("/ui/compare", job=both)
    assert "Graph size 75.0 MB 75.0 MB Size of all files 76.0 MB 76.0 MB" in words


def test_the_line_breaks_where_the_machine_changes(stage, model):
    for commit, cpu in zip("123", "aab", strict=True):
        stage.succeeded(model, timed(commit, cpu=cpu))
    page = history(stage, model)
    assert "changed at 33333333." in page
    assert page.partition('id="speed"')[0].count('class="trace"') == 2  # One for each workload.
    assert page.count('title="Against ') == 2  # Nor is a change given across the break.


def test_a_gpu_that_a_job_did_not_use_is_no_other_machine(stage, model):
    beside_a_gpu = timed("2")
    beside_a_gpu.machine.gpu = "NVIDIA L4"
    both = [stage.succeeded(model, report) for report in (timed("1"), beside_a_gpu)]
    assert "changed at" not in history(stage, model)
    assert "Against A, B runs" in stage.words("/ui/compare", job=both)


def test_revisions_that_missed_the_same_gate_share_a_line_under_the_chart(stage, model):
    for commit, ms in [("1", 20), ("2", 40), ("3", 40)]:
        stage.succeeded(model, timed(commit, ms), gates=GATE)
    assert "22222222, 33333333 missed max_regression" in stage.words("/ui/history", model=model)


def test_an_undecided_gate_is_not_shown_as_passed(stage, model):
    first = stage.succeeded(model, timed("1"))
    second = stage.succeeded(model, timed("2"), gates={"min_speedup": 1.6})
    assert "20.0 ms, left min_speedup undecided" in stage.words("/ui/history", model=model)
    words = stage.words("/ui/compare", job=[first, second])
    assert "B left min_speedup undecided." in words and f"{NOTHING} Undecided The" in words


@pytest.mark.parametrize(
    ("second", "sentence"),
    [
        (
            {"ms": 40, "long_ms": 240, "size": 150_000_000},
            f"Against A, B runs 2.00{TIMES} to 3.00{TIMES} slower on 'single' and 'long', and is "
            "100.0% larger. B missed max_latency_ms.",
        ),
        (
            {"ms": 10, "long_ms": 81},
            f"Against A, B runs 2.00{TIMES} faster on 'single', as fast (within the noise) on "
            "'long', and is the same size.",
        ),
    ],
)
def test_a_comparison_sums_up_and_shows_the_gates_of_both(stage, model, second, sentence):
    a = stage.succeeded(model, timed("1"), gates={"min_speedup": 1.1})
    b = stage.succeeded(model, timed("2", **second), gates={"max_latency_ms": 100})
    words = stage.words("/ui/compare", job=[a, b])
    assert f"{sentence} A · " in words
    assert "Gate min_speedup Passed The speed-up" in words
    assert re.search(f"Gate max_latency_ms {NOTHING} (Passed|Failed) The median", words)


@pytest.mark.parametrize("report", [None, a_report(error=0.5)], ids=["no report", "a report"])
def test_a_comparison_keeps_the_good_figures_beside_a_failure(stage, model, report):
    good = stage.succeeded(model, timed("1"))
    bad = stage.failed("parity_failed", "The logits differ.", report, model)
    words = stage.words("/ui/compare", job=[good, bad])
    assert (
        "A succeeded. B failed with the error parity_failed." in words
        and "The logits differ." in words
    )
    for figure in (
        "1.50 to 1.66",
        "20.0 ms (128 tokens)",
        "Graph size 75.0 MB",
        "Load time 100 ms",
    ):
        assert f"{figure} {NOTHING}" in words
    assert f"Graph size {NOTHING} 75.0 MB Nodes" in stage.words("/ui/compare", job=[bad, good])


@pytest.mark.wide
def test_latency_is_drawn_and_no_cell_is_lost_on_a_phone(page, stage, model):
    for commit, ms in [("1", 22), ("2", 20), ("3", 40)]:
        last = stage.succeeded(model, timed(commit, ms), gates=GATE)
    bad = disagreeing(stage, model, "4")
    page.goto(f"{stage.url}/ui/history?model={model}")
    dots = page.locator("#latencies .card").first.locator("circle.second").all()
    one, two, three = (dot.bounding_box()["y"] for dot in dots)
    assert three < one < two
    assert f"{MINUS}9.1%" in page.locator("#runs").inner_text()
    assert unreadable_cells(page) == []
    page.locator(f"#job-{last}").get_by_role("link", name="Compare with previous").click()
    assert f"2.00{TIMES} slower" in page.locator("#sentence").inner_text()
    assert unreadable_cells(page, "#sides") == []
    for path in ("/ui/history", f"/ui/compare?job={last}&job={bad}"):
        page.goto(stage.url + path)
        assert unreadable_cells(page) == []
