import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext

from tests.service.scripted.scripted_figures import report
from workers.contract.errors import KilnError
from workers.jobs.database import open_database
from workers.jobs.records import as_job, require_row
from workers.jobs.tables import metadata


def test_the_migrations_build_exactly_the_tables_that_the_code_uses(tmp_path):
    with open_database(tmp_path / "jobs.sqlite").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    with open_database(tmp_path / "jobs.sqlite").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(KilnError, match=r"newer onnxkiln \(schema version 999\)"):
        open_database(tmp_path / "jobs.sqlite")


def test_a_damaged_database_is_refused_and_left_as_it_is(tmp_path):
    file = tmp_path / "jobs.sqlite"
    file.write_text("something else" * 100)
    with pytest.raises(KilnError, match="backup"):
        open_database(file)
    assert file.read_text() == "something else" * 100


def test_a_job_of_the_first_schema_reads_as_a_job_of_today(tmp_path):
    config = Config()
    config.set_main_option("script_location", "workers.jobs:migrations")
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
