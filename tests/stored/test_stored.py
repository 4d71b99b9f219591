"""Data folders that earlier releases left, made by `make.py`, open whole."""

import hashlib
import io
import json
import re
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import onnxruntime
import pytest

from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.storage.retention import enforce_retention
from tests.service.processes import HOME_NAME, SCRIPTED, serving
from tests.workers.jobs.runs import built

FOLDERS = sorted(Path(__file__).parent.glob("schema-*.zip"))


def assert_holds(now, then, where="answer"):
    """A later release may add fields, and may change none."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert_holds(now[name], value, f"{where}.{name}")
    elif isinstance(then, list):
        for one, other in zip(now, then, strict=True):
            assert_holds(one, other, f"{where}[]")
    else:
        assert now == then, where


def unpack(stored, home):
    with zipfile.ZipFile(stored) as packed:
        packed.extractall(home)
        return json.loads(packed.read("answers.json"))


def test_the_folder_of_the_first_release_is_kept():
    assert FOLDERS[0].name == "schema-2.zip"


@pytest.mark.parametrize("stored", FOLDERS, ids=lambda path: path.stem)
def test_a_stored_data_folder_answers_as_it_did_and_its_queued_job_runs(stored, tmp_path):
    succeeded, failed, queued = unpack(stored, tmp_path / HOME_NAME)
    with serving(tmp_path, **SCRIPTED) as service:
        ran = service.ended(queued["job"]["id"])
        assert (ran["status"], ran["attempts"]) == ("succeeded", 1)
        assert_holds(ran["request"], queued["job"]["request"])
        for then in (succeeded, failed):
            job_id = then["job"]["id"]
            assert_holds(service.job(job_id), then["job"])
            assert list(service.events(job_id)) == then["events"]
            assert service.http.get(f"/ui/jobs/{job_id}").status_code == 200
            its_model = {"model": then["job"]["request"]["model_id"], "like": job_id}
            history = service.http.get("/ui/history", params=its_model).text
            assert f'id="job-{job_id}"' in history
            assert ("Latency of" in history) or then is failed
        both = {"job": [succeeded["job"]["id"], failed["job"]["id"]]}
        assert "A succeeded. B failed" in service.http.get("/ui/compare", params=both).text
        model_id = succeeded["job"]["request"]["model_id"]
        found = service.http.get("/jobs", params={"model_id": model_id}).json()["jobs"]
        assert [job["id"] for job in found] == [ran["id"], succeeded["job"]["id"]]

        links = succeeded["job"]["links"]
        assert service.http.get(links["report"]).json() == succeeded["report"]
        artifact = service.http.get(links["artifact"]).content
        assert hashlib.sha256(artifact).hexdigest() == succeeded["artifact_sha256"]
        before = set(service.stored("artifacts"))
        assert service.http.delete(links["self"]).status_code == 204
        assert len(before - set(service.stored("artifacts"))) == 1

    with zipfile.ZipFile(io.BytesIO(artifact)) as files:
        report = Report.model_validate_json(files.read("report.json"))
        assert_holds(report.model_dump(mode="json"), succeeded["report"])
        assert onnxruntime.InferenceSession(files.read("model.onnx")).get_outputs()


@pytest.mark.parametrize("stored", FOLDERS, ids=lambda path: path.stem)
def test_a_stored_artifact_counts_towards_a_size_limit_only_if_one_is_set(stored, tmp_path):
    succeeded, *_ = unpack(stored, tmp_path)
    size = sum(file["size_bytes"] for file in succeeded["report"]["files"])
    with open_deployment(Settings(home=tmp_path)) as home:
        built(home)
        for room, kept in [(None, True), (2 * size, True), (size, False)]:
            enforce_retention(home.engine, Settings(home=tmp_path, artifact_retention_bytes=room))
            assert bool(home.jobs.get(succeeded["job"]["id"]).links.artifact) == kept


@pytest.mark.wide
@pytest.mark.parametrize("stored", FOLDERS, ids=lambda path: path.stem)
def test_a_job_that_was_running_when_its_release_was_killed_starts_over(stored, tmp_path):
    home = tmp_path / HOME_NAME
    job_id = unpack(stored, home)[-1]["job"]["id"]
    with closing(sqlite3.connect(home / "onnxkiln.sqlite")) as database:
        database.executescript(f"""
            UPDATE jobs SET status = 'running', attempts = 1, attempt_id = id || '-0',
                worker_id = 'old', started_at = created_at WHERE id = '{job_id}';
            UPDATE workflow_status SET status = 'PENDING', executor_id = 'old'
                WHERE workflow_uuid = '{job_id}:1';
            INSERT INTO workers (id, heartbeat_at) VALUES ('old', datetime());
        """)
    for folder in ("workers/onnxkiln-worker-old", f"scratch/onnxkiln-job-{job_id}-0"):
        (home / folder).mkdir(parents=True)
    with serving(tmp_path, **SCRIPTED) as service:
        ran = service.ended(job_id)
        assert (ran["status"], ran["attempts"], service.stored("scratch")) == ("succeeded", 2, [])


@pytest.mark.parametrize("stored", FOLDERS, ids=lambda path: path.stem)
def test_nothing_in_a_stored_database_names_a_python_module(stored, tmp_path):
    """So modules may move. The queue would store pickles, which name them, if it were let."""
    unpack(stored, tmp_path)
    with closing(sqlite3.connect(tmp_path / "onnxkiln.sqlite")) as database:
        rows = [line for line in database.iterdump() if line.startswith("INSERT")]
    assert any("deliver_job" in row for row in rows)
    module_or_pickle = re.compile(r"\b(workers|service)\.[a-z_]+\.[a-z_]|pickle|'gA[SUW]V")
    assert [row[:200] for row in rows if module_or_pickle.search(row)] == []
