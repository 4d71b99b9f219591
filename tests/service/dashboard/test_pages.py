"""The pages over plain HTTP, as a browser without scripts would use them."""

import re

import psutil
import pytest

from onnxkiln.dashboard.form import BLANK
from onnxkiln.dashboard.pages.home import PAGE_SIZE
from onnxkiln_workers.contract.progress import Download, StageFinished, StageStarted
from tests.service.dashboard.staged import a_report, of_a_graph
from tests.service.scripted.scripted_figures import generation


def text(stage, path, **query):
    response = stage.service.http.get(path, params=query)
    assert response.status_code == 200
    return response.text


def listed(page):
    return re.findall(r'<tr id="job-(\w+)"', page)


def test_run_again_forces_a_new_job_with_the_same_request(stage):
    first = stage.succeeded(revision="v1", gates={"min_speedup": 9.0}, passes={"only": []})
    second = stage.service.http.post(f"/ui/jobs/{first}/again").headers["location"].split("/")[-1]
    assert first != second
    forced = stage.service.job(first)["request"] | {"force": True}
    assert stage.service.job(second)["request"] == forced


@pytest.mark.parametrize(
    ("name", "value"),
    [("model_id", "/not/allowed"), ("callback_url", "https://ci.example/"), ("provider", "cuda")],
)
def test_what_only_the_server_refuses_is_also_shown_beside_its_field(stage, name, value):
    page = stage.service.http.post("/", data={**BLANK, "model_id": "test/model", name: value}).text
    assert re.findall(r'id="(\w+)-mistake"', page) == [name]
    assert f'value="{value}"' in page


def test_a_form_with_endless_fields_is_refused(stage):
    response = stage.service.http.post("/", data={f"field{n}": "x" for n in range(1001)})
    assert response.status_code == 400 and "more than 1,000 fields" in response.text


def test_paging_keeps_the_search_and_shows_every_job_once(stage):
    ids = [stage.service.submit(f"paged/model-{n}") for n in range(PAGE_SIZE + 2)]
    first = text(stage, "/", q="paged/")
    older = re.search(r'href="([^"]+)">Older', first)[1].replace("&amp;", "&")
    second = stage.service.http.get(older).text
    assert listed(first) + listed(second) == ids[::-1]
    assert "Older" not in second


def test_a_new_attempt_starts_its_stages_afresh(stage):
    attempt = stage.start()
    attempt.record(StageStarted(stage="resolve"))
    attempt.record(StageFinished(stage="resolve", seconds=2))
    attempt.record(Download(file="weights", done_bytes=1, total_bytes=None))
    assert '<li class="done"' in text(stage, f"/ui/jobs/{attempt.job_id}")
    attempt.hand_back()
    stage.take(attempt.job_id)
    page = text(stage, f"/ui/jobs/{attempt.job_id}")
    assert page.count('<li class="waiting"') == 6
    assert "<progress" not in page


def test_history_has_a_point_for_each_commit_and_keeps_other_options_apart(stage):
    def run(commit, **fields):
        return stage.succeeded("test/history", a_report(commit=commit * 40), **fields)

    other = run("a", passes={"skip": ["attention-fusion"]})
    _, second, first_again = run("a"), run("b"), run("a")

    def points(**query):
        page = text(stage, "/ui/history", model="test/history", **query)
        return re.findall(r'<a href="/ui/jobs/(\w+)" tabindex', page)

    assert points() == [first_again, second] * 3
    assert points(like=other) == [other] * 3


def test_comparing_warns_when_the_machines_differ(stage):
    here, again, there = (stage.succeeded(report=a_report(cpu=cpu)) for cpu in "aab")
    assert "different machines" in text(stage, "/ui/compare", job=[here, there])
    assert "different machines" not in text(stage, "/ui/compare", job=[here, again])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("invalid_value", "does not suit"),
        ("path_not_allowed", "MODEL_ROOTS"),
        ("accuracy_failed", "choose a higher precision"),
        ("invalid_samples", "samples of the kind"),
        ("samples_not_found", "upload the samples again"),
        ("model_too_large", "MAX_MODEL_BYTES"),
    ],
)
def test_a_failure_that_would_repeat_is_not_answered_with_run_it_again(stage, code, words):
    assert words in text(stage, f"/ui/jobs/{stage.failed(code, 'The cause.')}")


def test_a_report_with_every_list_empty_is_still_shown(stage):
    report = a_report()
    [graph] = report.graphs
    graph.operators_before = graph.operators_after = {}
    graph.passes = graph.attention = graph.expands = []
    report.parity.cases = report.benchmark.workloads = []
    bare = stage.succeeded("test/bare", report)
    assert "No pass ran." in text(stage, f"/ui/jobs/{bare}")
    assert bare in text(stage, "/ui/history", model="test/bare")
    assert 'id="sides"' in text(stage, "/ui/compare", job=[bare, stage.succeeded()])


def test_a_generation_is_shown_judged_and_compared(stage):
    report = a_report()
    report.benchmark.generation, report.usage_in_optimum = generation(), "ORTModelForCausalLM"
    job = stage.succeeded("test/writer", report, gates={"min_tokens_per_second": 60.0})
    page = text(stage, f"/ui/jobs/{job}")
    for words in ("40.0 ms (36.0 to 44.0)", "25.0 (22.5 to", "60.0 tokens/s", "ORTModelFor"):
        assert words in page
    other = stage.succeeded()
    assert 'id="generation"' not in text(stage, f"/ui/jobs/{other}")
    assert "first token in 40.0 ms, then 50.0" in text(stage, "/ui/compare", job=[other, job])


def test_a_job_with_nothing_to_compare_says_so(stage):
    done, waiting = stage.succeeded(), stage.service.submit("test/model")
    assert "B is still queued." in text(stage, "/ui/compare", job=[done, waiting])


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/ui/jobs/none", 404),
        ("/ui/compare?job=none", 404),
        ("/ui/jobs/{done}/graphs/report.json", 404),
        ("/ui/netron/server.py", 404),
        ("/ui/netron/index.html", 404),
        ("/ui/jobs/{waiting}/graph", 409),
        ("/?cursor=x", 422),
        ("/ui/history?model=never/run", 200),
    ],
)
def test_a_wrong_address_gets_a_page(stage, path, status):
    path = path.format(done=stage.succeeded(), waiting=stage.service.submit("test/model"))
    response = stage.service.http.get(path)
    assert (response.status_code, response.headers["content-type"][:9]) == (status, "text/html")


def test_the_reference_loads_only_files_that_we_serve(stage):
    files = re.findall(r'(?:src|href)="([^"]+)"', text(stage, "/docs"))
    assert any("swagger-ui-bundle.js" in file for file in files)
    assert all(re.match(r"/(\w|$)", file) for file in files)
    assert {stage.service.http.get(file).status_code for file in files} == {200}


def test_refreshes_stay_out_of_the_log(stage):
    for path in ("/?q=quiet&refresh", "/?q=loud"):
        assert stage.service.http.get(path).status_code == 200
    log = stage.service.log.read_text()
    assert "q=loud" in log and "q=quiet" not in log


def test_serving_pages_loads_no_model_library(stage):
    text(stage, f"/ui/jobs/{stage.succeeded()}")
    loaded = [part.path for part in psutil.Process(stage.service.process.pid).memory_maps()]
    assert not [path for path in loaded if re.search("/(torch|onnx|onnxruntime)/", path)]


def test_the_pages_of_a_graph_name_it_as_the_reference_with_or_without_a_benchmark(stage):
    timed = stage.succeeded("test/graph", of_a_graph(a_report()))
    untimed = stage.succeeded("test/graph", of_a_graph(a_report(), timed=False), benchmark=False)
    job = stage.words(f"/ui/jobs/{timed}")
    assert "faster than the input graph" in job and "Parity with the input graph" in job
    history = stage.words("/ui/history", model="test/graph")
    assert untimed[:8] in history and timed[:8] not in history and "no benchmark" in history
    compared = stage.words("/ui/compare", job=[timed, untimed])
    assert "Only jobs with a benchmark" in compared and "different machines" not in compared
    for words in (job, history, compared, stage.words("/ui/history"), stage.words("/", q="graph")):
        assert not re.search("PyTorch|[Pp]lain export|unknown", words)
