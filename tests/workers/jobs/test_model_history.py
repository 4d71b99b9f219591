"""Which jobs are one model's, and which revision follows which, on each database."""

from onnxkiln.dashboard.revisions import series_of
from onnxkiln_workers.contract.errors import ErrorInfo
from onnxkiln_workers.contract.job import Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db import history
from onnxkiln_workers.jobs.db.history import model_key, read_entries, read_models
from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from onnxkiln_workers.jobs.submit.submission import Submission
from tests.service.scripted.scripted_figures import report


def test_a_model_has_its_failures_and_its_ids_in_any_case(home):
    def start(model_id, digit):
        job = home.jobs.submit(OptimizeRequest(model_id=model_id, revision=digit * 40))
        return begin_attempt(home.engine, job.id, "worker")

    start("acme/reranker", "1").succeed(report(commit="1" * 40), "one")
    start("Acme/Reranker", "2").fail(ErrorInfo(code="export_failed", message="No."))
    start("acme/other", "3").succeed(report(commit="3" * 40), "other")
    start("acme/reranker", "4")
    [series] = series_of(read_entries(home.engine, "ACME/reranker"))
    assert [point.name for point in series.points] == ["11111111", "22222222"]
    assert read_entries(home.engine, "acme/\0") == []


def test_a_busy_model_crowds_out_no_other(home, monkeypatch):
    monkeypatch.setattr(history, "MAX_JOBS", 2)
    for digit, model_id in enumerate(["acme/quiet", "acme/busy", "Acme/Busy", "acme/busy"]):
        job = home.jobs.submit(OptimizeRequest(model_id=model_id, revision=str(digit) * 40))
        begin_attempt(home.engine, job.id, "worker").succeed(report(commit=str(digit) * 40), job.id)
    (number, busy), (_, quiet) = read_models(home.engine)
    assert [[entry.name[0] for entry in its] for its in (busy, quiet)] == [["2", "3"], ["0"]]
    assert read_entries(home.engine, "acme/quiet") == quiet
    assert [entries for _, entries in read_models(home.engine, before=number)] == [quiet]


def test_a_push_that_left_a_folder_as_it_was_is_not_compared_with_its_own_run(home, tmp_path):
    folder = tmp_path / "ranker"
    folder.mkdir()

    def push(digit, weights):
        (folder / "weights").write_text(weights)
        trigger = Trigger(sender="github", commit=digit * 40)
        submission = Submission(OptimizeRequest(model_id=str(folder)), trigger)
        return home.jobs.submit_all([submission]).jobs[0].id

    first = push("1", "old")
    begin_attempt(home.engine, first, "worker").succeed(report(), "old")
    second, third = push("2", "new"), push("3", "new")
    begin_attempt(home.engine, second, "worker").succeed(report(), "new")
    assert home.jobs.get(third).reused_from == second
    [series] = series_of(read_entries(home.engine, str(folder)))
    assert [series.previous(point).job.id for point in series.points[1:]] == [first, first]


def test_uploads_of_one_telling_name_are_one_model():
    def keys(name):
        return {model_key(f"upload:{digit * 64}/{name}") for digit in "12"}

    assert (len(keys("ranker.onnx")), len(keys("model.onnx"))) == (1, 2)
