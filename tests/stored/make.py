"""Keep a small data folder of this version, so that later versions prove that they open it.

Run `python -m tests.stored.make` at each release that changes the tables or the report, and
commit the zip. It holds the data folder, and in `answers.json` what this version's API said.
"""

import hashlib
import json
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from tests.mock_commits import Account
from tests.mock_hub import Repo, serve_hub
from tests.service.processes import eventually, serving
from tests.zoo import save_model

MODEL = "example/tiny-bert"
REQUEST = {
    "precision": "int8",
    "samples": [f"the number {number} is in a short text" for number in range(64)],
    "workloads": [{"name": "pair", "lengths": [9, 4]}],
    "gates": {"min_fused_share": 1},
    "publish": f"{MODEL}-onnx",
}


def main():
    with tempfile.TemporaryDirectory() as name, serve_hub() as hub:
        folder = Path(name)
        hub.repos[MODEL] = Repo(save_model("bert", folder / "model"))
        hub.git.accounts["hf_writes"] = Account("example")
        variables = {
            "ONNXKILN_PUBLISH_TOKEN": "hf_writes",
            "ONNXKILN_PUBLISH_REPOSITORIES": "example/*",
            "HF_ENDPOINT": hub.url,
            "HF_HOME": folder / "cache",
            "ONNXKILN_BENCHMARK_LOCK": folder / "lock",
        }
        with serving(folder, **variables) as service:
            ids = [service.submit(MODEL, **REQUEST), service.submit("example/missing")]
            for job_id in ids:
                list(service.events(job_id))
            eventually(lambda: service.job(ids[0])["publication"]["commit"])
        with serving(folder, "--workers=0", **variables) as service:
            ids.append(service.submit(MODEL, samples=REQUEST["samples"]))
            answers = [_answers(service, job_id) for job_id in ids]
        statuses = [answer["job"]["status"] for answer in answers]
        assert statuses == ["succeeded", "failed", "queued"], answers
        print(_pack(service.home, answers))


def _answers(service, job_id):
    job = service.job(job_id)
    answers = {"job": job}
    if job["finished_at"]:
        answers["events"] = list(service.events(job_id))
    if job["links"]["artifact"]:
        answers["report"] = service.http.get(job["links"]["report"]).json()
        artifact = service.http.get(job["links"]["artifact"]).content
        answers["artifact_sha256"] = hashlib.sha256(artifact).hexdigest()
    return answers


def _pack(home, answers):
    database = home / "onnxkiln.sqlite"
    with closing(sqlite3.connect(database)) as connection:
        (schema,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
        connection.execute("VACUUM")  # Deleted rows, such as a worker's host, leave the file.
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    target = Path(__file__).with_name(f"schema-{schema}.zip")
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("answers.json", json.dumps(answers, indent=1))
        for file in (database, *sorted((home / "artifacts").iterdir())):
            packed.write(file, file.relative_to(home))
    return target


if __name__ == "__main__":
    main()
