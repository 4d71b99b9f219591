import pytest

from tests.service.scripted.scripted_figures import report
from workers.contract.request import OptimizeRequest
from workers.contract.settings import Settings
from workers.jobs.attempts import begin_attempt
from workers.jobs.home import open_home


@pytest.fixture
def home(tmp_path):
    with open_home(Settings(home=tmp_path)) as home:
        yield home


def test_jobs_are_found_by_model_revision_id_commit_and_verdict(home):
    one, two, three = (
        home.jobs.submit(OptimizeRequest(model_id=name, revision=revision)).id
        for name, revision in [("x/My_Bert", None), ("x/my-bert", "next"), ("x/gpt", None)]
    )
    begin_attempt(home.engine, three, "worker").succeed(report(commit="c0ffee00"), "key")
    for wanted, ids in [
        ({"search": " BERT "}, [two, one]),
        ({"search": "y_b"}, [one]),
        ({"search": "%"}, []),
        ({"search": "next"}, [two]),
        ({"search": one[:12]}, [one]),
        ({"search": "C0FFEE0"}, [three]),
        ({"model_id": "x/my-bert"}, [two]),
        ({"verdict": "passed"}, [three]),
    ]:
        assert [job.id for job in home.jobs.page((), None, 9, **wanted).jobs] == ids, wanted


def test_a_queued_job_knows_its_place(home):
    jobs = [home.jobs.submit(OptimizeRequest(model_id="a/b")) for _ in range(4)]
    assert [job.queue_position for job in jobs] == [1, 2, 3, 4]
    begin_attempt(home.engine, jobs[0].id, "worker")
    home.jobs.cancel(jobs[2].id)
    assert [home.jobs.get(job.id).queue_position for job in jobs] == [None, 1, None, 2]
