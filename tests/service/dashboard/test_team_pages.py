"""What the pages say of workers, and of results that were reused or have expired."""

from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from onnxkiln_workers.jobs.queue.heartbeats import sign_off
from onnxkiln_workers.jobs.storage.retention import enforce_retention
from tests.service.dashboard.staged import a_report
from tests.workers.jobs.runs import COMMIT, hire


def test_the_workers_are_listed_with_their_jobs_while_they_live(stage):
    hire(stage.home, "busy", cpu="Some CPU", gpu="Some GPU", onnxruntime="1.32.0")
    job_id = stage.service.submit("test/listed")
    begin_attempt(stage.home.engine, job_id, "busy")
    page = stage.words("/ui/workers")
    assert f"busy {job_id[:8]} CPU, CUDA Some CPU 2 cores, 1 B, Some GPU onnxruntime 1.32.0" in page
    stage.service.http.post(f"/jobs/{job_id}/cancel")
    assert "1 alive, 0 at work" in stage.words("/ui/workers")
    sign_off(stage.home.engine, "busy")
    assert "No worker is running" in stage.words("/ui/workers")


def test_a_shared_run_is_named_and_an_expired_artifact_is_not_offered(stage):
    hire(stage.home, "the test")
    attempt = stage.start("test/shared", revision=COMMIT)
    first = attempt.job_id
    path = f"/ui/jobs/{stage.service.submit('test/shared', revision=COMMIT)}"
    assert f"shares the run of an identical one, {first[:8]}" in stage.words(path)
    stage.succeed(attempt, a_report())
    assert f"has the result of an identical one, {first[:8]}" in stage.words(path)
    assert "Download" in stage.words(path) and "identical one" not in stage.words(
        f"/ui/jobs/{first}"
    )

    reused = f"/ui/jobs/{stage.service.submit('test/shared', revision=COMMIT)}"
    assert "has the result of" in stage.words(reused) and "No stage ran" in stage.words(reused)

    brief = stage.home.settings.model_copy(update={"artifact_retention_days": 1e-9})
    enforce_retention(stage.home.engine, brief)
    page = stage.words(path)
    assert "The artifact has expired" in page and "faster than the plain export" in page
    assert "Download" not in page and "View graph" not in page
    assert "reused · expired" in stage.words("/", q="test/shared")
    assert stage.service.http.get(f"{path}/graph").status_code == 410
    sign_off(stage.home.engine, "the test")
