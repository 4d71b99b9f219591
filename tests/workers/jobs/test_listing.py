from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.listing import JobFilter
from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from tests.service.scripted.scripted_figures import report


def test_jobs_are_found_by_model_revision_id_commit_and_verdict(home):
    one, two, three = (
        home.jobs.submit(OptimizeRequest(model_id=name, revision=revision)).id
        for name, revision in [("x/My_Bert", None), ("x/my-bert", "next"), ("x/gpt", None)]
    )
    begin_attempt(home.engine, three, "worker").succeed(report(commit="c0ffee00"), "key")
    for wanted, ids in [
        ({"q": " BERT "}, [two, one]),
        ({"q": "y_b"}, [one]),
        ({"q": "%"}, []),
        ({"q": "a\0"}, []),
        ({"model_id": "\0"}, []),
        ({"q": "next"}, [two]),
        ({"q": one[:12]}, [one]),
        ({"q": "C0FFEE0"}, [three]),
        ({"model_id": "x/my-bert"}, [two]),
        ({"verdict": "passed"}, [three]),
    ]:
        assert [job.id for job in home.jobs.page(JobFilter(**wanted)).jobs] == ids, wanted


def test_a_queued_job_knows_its_place(home):
    jobs = [home.jobs.submit(OptimizeRequest(model_id="a/b")) for _ in range(4)]
    assert [job.queue_position for job in jobs] == [1, 2, 3, 4]
    begin_attempt(home.engine, jobs[0].id, "worker")
    home.jobs.cancel(jobs[2].id)
    assert [home.jobs.get(job.id).queue_position for job in jobs] == [None, 1, None, 2]


def test_pages_of_several_statuses_are_in_order_of_arrival(home):
    ids = [home.jobs.submit(OptimizeRequest(model_id="a/b")).id for _ in range(6)]
    for job_id in ids[1::2]:
        home.jobs.cancel(job_id)
    begin_attempt(home.engine, ids[2], "worker")
    first = home.jobs.page(JobFilter(status=["queued", "cancelled"], limit=3))
    second = home.jobs.page(JobFilter(status=["queued", "cancelled"], cursor=first.next, limit=3))
    assert [job.id for job in first.jobs + second.jobs] == [ids[n] for n in (5, 4, 3, 1, 0)]
    assert second.next is None
