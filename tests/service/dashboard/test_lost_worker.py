"""A job whose only worker was killed, with nobody left to take it back."""

from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.tables import workers
from tests.backends import Backend
from tests.service.processes import assert_published_once, working


def test_the_job_says_that_nothing_works_on_it_until_another_worker_comes(stage):
    service, backend = stage.service, Backend(stage.service.home)
    with working(backend) as worker:
        job_id = service.submit("test/holds")
        held = service.held(job_id)
        assert service.job(job_id)["worker_lost_at"] is None
        assert "No worker is running" not in stage.words("/")
        worker.process.kill()
        held.wait_until_gone()
    with writing(stage.home.engine) as connection:  # In place of waiting that long.
        long_ago = datetime.now(UTC) - timedelta(hours=1)
        connection.execute(sa.update(workers).values(heartbeat_at=long_ago))

    job = service.job(job_id)
    assert (job["status"], job["worker_lost_at"]) == ("running", job["started_at"])
    assert service.http.get("/jobs").json()["jobs"] == [job]
    page = stage.words(f"/ui/jobs/{job_id}")
    assert "Worker lost" in page and "Nothing is working on this job" in page
    assert "No worker is running" in page and "No worker is running" in stage.words("/ui/workers")
    assert "0 ms until its worker was lost" in page and "Export interrupted" in page
    listing = stage.words("/")
    assert "Worker lost export 0 ms" in listing and "No worker is running" in listing

    with working(backend):
        service.held(job_id, nth=2).release()
        assert assert_published_once(service, job_id)["worker_lost_at"] is None
