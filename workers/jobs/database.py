"""Open the database and bring its schema up to date. All that is particular to SQLite is here."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from workers.contract.errors import ErrorCode, KilnError

# Writers take turns; a slow disk must delay a request, not fail it.
_BUSY_SECONDS = 30


def open_database(file: Path) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(file))
    engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1)

    @sa.event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    try:
        # Changing the journal mode does not wait for other processes, so they take turns here.
        with file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # Readers never wait.
            _migrate(engine)
    except sa.exc.DBAPIError as error:
        raise KilnError(
            ErrorCode.DATABASE_UNUSABLE,
            f"The database {file} cannot be used ({error.orig}). "
            "Restore it from a backup, or set ONNXKILN_HOME to another folder.",
        ) from error
    return engine


@contextmanager
def writing(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A transaction in which rows read `FOR UPDATE` stay as they were read."""
    with engine.begin() as connection:
        if engine.dialect.name == "sqlite":  # It has no row locks: take the one lock at once.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    scripts = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with writing(engine) as connection:
        found = MigrationContext.configure(connection).get_current_revision()
        if found is not None and found not in known:
            raise KilnError(
                ErrorCode.DATABASE_UNUSABLE,
                f"The database was written by a newer onnxkiln (schema version {found}). "
                "Upgrade onnxkiln, or set ONNXKILN_HOME to another folder.",
            )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
