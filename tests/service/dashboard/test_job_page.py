"""The job's page on a phone, and beside another job of the same model."""

import html
import json
import re
import subprocess

import pytest
import sqlalchemy as sa

from onnxkiln_workers.contract.job import Delivery
from onnxkiln_workers.contract.report import FileEntry
from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.tables import jobs
from tests.lowered import lowered
from tests.service.dashboard.phone import unreadable_cells
from tests.service.dashboard.staged import a_report
from tests.service.scripted.scripted_figures import generation
from tests.workers.jobs.runs import hire

LONG = "/model/decoder/layers.11/encoder_attn/out_proj/MatMul"


@pytest.mark.wide
def test_a_phone_shows_every_cell_and_all_of_a_command(page, stage):
    report = lowered(a_report(text=LONG), LONG)
    report.benchmark.generation = generation()
    report.files = [FileEntry(path=LONG, size_bytes=1, sha256="f" * 64)]
    job_id = stage.succeeded(report=report)
    refused = Delivery(id="a", kind="callback", target=LONG * 2, status="failed", error=LONG)
    with writing(stage.home.engine) as connection:
        this_job = sa.update(jobs).where(jobs.c.id == job_id)
        connection.execute(this_job.values(deliveries=[refused.model_dump(mode="json")]))
    page.goto(f"{stage.url}/ui/jobs/{job_id}")
    assert unreadable_cells(page) == []
    command = page.locator("#fetch").bounding_box()
    assert page.locator("[data-copy=fetch]").bounding_box()["y"] >= command["y"] + command["height"]

    hire(stage.home, cpu="Intel(R) Xeon(R) Platinum 8481C CPU @ 2.70GHz", onnxruntime="1.32.0")
    page.goto(f"{stage.url}/ui/workers")
    assert unreadable_cells(page) == []


def test_two_jobs_of_one_model_are_downloaded_side_by_side(stage, tmp_path):
    for commit in ("a" * 40, "b" * 40):
        page = stage.service.http.get(f"/ui/jobs/{stage.succeeded(report=a_report(commit=commit))}")
        commands = html.unescape(re.search('id="fetch">([^<]*)', page.text)[1])
        subprocess.run(["sh", "-ec", commands], cwd=tmp_path, check=True)
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("*/report.json")]
    assert sorted(report["source"]["commit"][0] for report in reports) == ["a", "b"]


def test_the_heading_names_the_target(stage):
    job_id = stage.succeeded(target="onnx", min_onnxruntime="1.20")
    assert re.search("fp32 on CPU, for onnx, [^·]*1.20", stage.words(f"/ui/jobs/{job_id}"))
