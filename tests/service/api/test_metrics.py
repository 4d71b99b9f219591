"""`/metrics` on real processes, read by Prometheus's own parser."""

from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from onnxkiln_workers.contract.progress import StageFinished
from onnxkiln_workers.jobs.db.database import writing
from onnxkiln_workers.jobs.db.tables import metric_rows
from onnxkiln_workers.jobs.deployment import open_deployment
from onnxkiln_workers.jobs.metrics import Total, count_stage, fold_metrics, read_totals
from tests.service.processes import SCRIPTED, eventually, serving


def figures(service):
    response = service.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return {
        (sample.name.removeprefix("onnxkiln_"), *filter(None, sample.labels.values())): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


def test_every_api_process_tells_what_all_the_workers_did(tmp_path, backend):
    variables = backend.variables | SCRIPTED
    with serving(tmp_path, "--workers=0", **variables) as api:
        names = ("works", "disagrees", "holds", "works", "works")
        works, _, holds, cancelled, _ = [api.submit(f"test/{name}") for name in names]
        api.http.post(f"/jobs/{cancelled}/cancel")
        idle = figures(api)
        assert (idle["queue_length",], idle["workers", "cpu"]) == (4, 0)
        assert idle["stage_seconds_count", "export"] == 0

        with serving(tmp_path, **variables) as other:
            api.held(holds)
            assert api.http.delete(f"/jobs/{works}").status_code == 204  # A counter never falls.
            busy = eventually(lambda: (seen := figures(api)) == figures(other) and seen)

    expected = {
        ("queue_length",): 1,
        ("jobs_running",): 1,
        ("workers", "cpu"): 1,
        ("jobs_finished_total", "succeeded", "passed"): 1,
        ("jobs_finished_total", "succeeded", "failed"): 0,
        ("jobs_finished_total", "parity_failed", "failed"): 1,
        ("jobs_finished_total", "cancelled"): 1,
        ("stage_seconds_count", "export"): 2,
        ("stage_seconds_sum", "export"): 1.0,
        ("stage_seconds_bucket", "0.5", "export"): 2,
        ("stage_seconds_bucket", "+Inf", "export"): 2,
        ("queue_seconds_count",): 2,
    }
    assert {name: busy.get(name) for name in expected} == expected


def test_folding_keeps_the_table_small_and_loses_nothing_beside_writers(backend):
    with open_deployment(backend.settings()) as home:

        def write_and_fold(_):
            with writing(home.engine) as connection:
                for seconds in [0.75, 10_000] * 100:
                    count_stage(connection, StageFinished(stage="export", seconds=seconds))
            fold_metrics(home.engine)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write_and_fold, range(12)))

        assert read_totals(home.engine) == {
            ("stage", "export", "1"): Total(1200, 900),
            ("stage", "export", "inf"): Total(1200, 12_000_000),
        }
        with home.engine.connect() as connection:
            assert connection.scalar(sa.select(sa.func.count()).select_from(metric_rows)) < 1100
