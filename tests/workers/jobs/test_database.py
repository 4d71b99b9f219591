import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.orders import Abilities
from onnxkiln_workers.contract.report import Machine
from onnxkiln_workers.jobs.db.database import OUTAGE, insert_new, open_database, take_turns, writing
from onnxkiln_workers.jobs.db.job_rows import as_job, require_row
from onnxkiln_workers.jobs.db.tables import discarded_artifacts, metadata
from onnxkiln_workers.jobs.queue.heartbeats import beat, list_workers, living_workers
from tests.service.scripted.scripted_figures import report


def test_the_migrations_build_exactly_the_tables_that_the_code_uses(backend):
    with backend.engine() as engine, engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_from_a_newer_release_is_refused(backend):
    backend.sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(KilnError, match=r"newer onnxkiln \(schema version 999\)"):
        backend.sql("SELECT 1")


def test_a_key_is_inserted_once(backend):
    with backend.engine() as engine, writing(engine) as connection:
        inserted = [insert_new(connection, discarded_artifacts, key=key) for key in "aab"]
    assert inserted == [True, False, True]


def test_transactions_that_take_turns_lose_no_update(backend):
    def count_up(engine):
        with writing(engine) as connection:
            take_turns(connection, "counting")
            count = connection.scalar(sa.select(sa.func.count()).select_from(discarded_artifacts))
            time.sleep(0.02)
            connection.execute(sa.insert(discarded_artifacts).values(key=str(count)))

    with backend.engine() as engine, ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, [engine] * 8))
    assert len(backend.sql("SELECT * FROM discarded_artifacts")) == 8


@pytest.mark.wide
@pytest.mark.parametrize("hours", [-3, 3])
def test_a_machine_with_a_wrong_clock_is_seen_alive(shared_backend, monkeypatch, hours):
    class Wrong(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(hours=hours)

    machine = Machine(cpu="any", cores=1, memory_bytes=1, platform="any")
    with shared_backend.engine() as engine:
        with monkeypatch.context() as patch:
            patch.setattr("onnxkiln_workers.jobs.db.tables.datetime", Wrong)
            beat(engine, "skewed", Abilities(providers=("cpu",), machine=machine, versions={}))
            assert living_workers(engine) == {"skewed"}
        (worker,) = list_workers(engine)
    assert abs(worker.last_seen - datetime.now(UTC)) < timedelta(minutes=10)


@pytest.mark.wide
def test_a_session_that_the_server_ends_counts_as_an_outage(shared_backend, monkeypatch):
    monkeypatch.setattr("onnxkiln_workers.jobs.db.database.STALL_SECONDS", 1)
    with shared_backend.engine() as engine, pytest.raises(OUTAGE), writing(engine) as connection:
        time.sleep(2)
        connection.execute(sa.select(1))


@pytest.mark.parametrize(
    "url",
    [
        "postgres://kiln:hush@hush@127.0.0.1/kiln",
        "postgres://kiln:hush@127.0.0.1:port/kiln",
        "postgres://kiln:hush@127.0.0.1",
        "postgres://kiln:hush/kiln",
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(KilnError, match="ONNXKILN_DATABASE_URL is wrong") as refusal:
        open_database(url)
    assert "hush" not in refusal.value.message


@pytest.mark.wide
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://kiln:hush@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://kiln@127.0.0.1:{port}/postgres?password=hush", "authentication failed"),
        ("postgres://kiln:{password}@127.0.0.1:{port}/missing", '"missing" does not exist'),
    ],
)
def test_a_database_that_refuses_is_named_without_the_password(real_servers, url, cause):
    password = quote(real_servers.password, safe="")
    with pytest.raises(KilnError, match=cause) as refusal:
        open_database(url.format(port=real_servers.database_port, password=password))
    assert refusal.value.code == "database_unusable"
    assert "hush" not in refusal.value.message and password[-24:] not in refusal.value.message


def test_a_damaged_database_is_refused_and_left_as_it_is(tmp_path):
    file = tmp_path / "jobs.sqlite"
    file.write_text("something else" * 100)
    with pytest.raises(KilnError, match="backup"):
        open_database(file)
    assert file.read_text() == "something else" * 100


def test_a_job_of_the_first_schema_reads_as_a_job_of_today(tmp_path):
    config = Config()
    config.set_main_option("script_location", "onnxkiln_workers.jobs.db:migrations")
    with sa.create_engine(f"sqlite:///{tmp_path}/jobs.sqlite").begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        connection.exec_driver_sql(
            "INSERT INTO jobs (id, request, status, verdict, attempts, has_report, created_at) "
            "VALUES ('a', ?, 'succeeded', 'passed', 1, 1, '2026-01-01 00:00:00')",
            ('{"model_id": "a/b"}',),
        )
        body = report(commit="c").model_dump_json()
        connection.exec_driver_sql("INSERT INTO job_reports VALUES ('a', ?)", (body,))
    with open_database(tmp_path / "jobs.sqlite").connect() as connection:
        job = as_job(require_row(connection, "a"))
    assert (job.gates, job.deliveries, job.trigger) == ([], [], None)
    assert (job.summary.commit, job.summary.size_bytes, job.summary.blocks_fused) == ("c", 900, 3)
