import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from workers.contract.errors import KilnError
from workers.jobs.database import open_database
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
