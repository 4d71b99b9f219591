"""Open the database and bring its schema up to date. What SQLite and PostgreSQL do differently
is here."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.dialects import postgresql, sqlite

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.jobs.db.tables import now

# What is raised while the database is away, busy or full: things that may pass.
OUTAGE = (sa.exc.OperationalError, sa.exc.TimeoutError)
# A process that stalls in a transaction loses its locks well before it is taken for dead.
STALL_SECONDS = 20
# Writers take turns; a slow disk must delay a request, not fail it. With SQLite, a process that
# stalls during a write holds up all the others.
_BUSY_SECONDS = 30
# PostgreSQL allows 100 connections by default, for all processes together.
_POOL = {"pool_size": 8, "max_overflow": 8, "pool_timeout": _BUSY_SECONDS}
# Without these, a host that vanishes holds its callers for a quarter of an hour. The URL may
# set others.
_LIBPQ = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "client_encoding": "utf8",
}


def open_database(where: Path | str) -> sa.Engine:
    """`where` is SQLite's file, or PostgreSQL's URL."""
    return _open_sqlite(where) if isinstance(where, Path) else _open_postgresql(where)


def describe(engine: sa.Engine) -> str:
    """For people, and so without the password."""
    url = engine.url
    if _is_sqlite(engine):
        return str(url.database)
    bare = sa.URL.create("postgresql", host=url.host, port=url.port, database=url.database)
    return bare.render_as_string()


def cause_of(error: BaseException | None) -> str:
    """The driver's words, without the statement and its values, which SQLAlchemy appends."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


@contextmanager
def naming_refusals(engine: sa.Engine) -> Iterator[None]:
    """At start-up: turn what the database raises into words for the operator."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        advice = (
            f"Restore it from a backup, or {_elsewhere(engine)}."
            if _is_sqlite(engine)
            else "Check that the server runs, that the database exists, and that the user in "
            "ONNXKILN_DATABASE_URL owns it."
        )
        message = f"The database {describe(engine)} cannot be used ({cause_of(error)}). {advice}"
        raise KilnError(ErrorCode.DATABASE_UNUSABLE, message) from None


@contextmanager
def writing(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A transaction in which rows read `FOR UPDATE` stay as they were read."""
    with engine.begin() as connection:
        if _is_sqlite(engine):  # It has no row locks: take the one lock at once.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:  # For the transaction alone, since a pooler may share the session with others.
            connection.exec_driver_sql(
                f"SELECT set_config('idle_in_transaction_session_timeout', '{STALL_SECONDS}s', "
                f"true), set_config('lock_timeout', '{_BUSY_SECONDS}s', true)"
            )
        yield connection


def take_turns(connection: sa.Connection, name: str) -> None:
    """Within `writing`: wait until no other transaction has taken this name."""
    if not _is_sqlite(connection):
        digest = hashlib.sha256(f"onnxkiln {name}".encode(errors="replace")).digest()
        number = sa.literal(int.from_bytes(digest[:8], signed=True), sa.BigInteger)
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(number)))


def insert_new(connection: sa.Connection, table: sa.Table, /, **values: Any) -> bool:
    """Insert the row, unless its key is taken."""
    insert = sqlite.insert if _is_sqlite(connection) else postgresql.insert
    statement = insert(table).values(values).on_conflict_do_nothing()
    return connection.execute(statement.returning(*table.primary_key)).first() is not None


def clock(connection: sa.Connection) -> datetime:
    """The time that all machines agree on, whatever their own clocks say."""
    if _is_sqlite(connection):
        return now()
    return connection.execute(sa.select(sa.func.clock_timestamp())).scalar_one()


def _is_sqlite(database: sa.Engine | sa.Connection) -> bool:
    return database.dialect.name == "sqlite"


def _elsewhere(engine: sa.Engine) -> str:
    if _is_sqlite(engine):
        return "set ONNXKILN_HOME to another folder"
    return "set ONNXKILN_DATABASE_URL to another database"


def _open_sqlite(file: Path) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(file))
    engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1)

    @sa.event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    # Changing the journal mode does not wait for other processes, so they take turns here.
    with naming_refusals(engine), file.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # Readers never wait.
        _migrate(engine)
    return engine


def _open_postgresql(text: str) -> sa.Engine:
    engine = sa.create_engine(
        _read_url(text), pool_pre_ping=True, isolation_level="READ COMMITTED", **_POOL
    )

    @sa.event.listens_for(engine, "handle_error")
    def name_outages_alike(context: sa.engine.ExceptionContext) -> None:
        """A session that was ended, or a primary that has become a standby, has other classes."""
        error = context.original_exception
        if getattr(error, "sqlstate", None) == "25006":  # read_only_sql_transaction
            context.is_disconnect = True
        if context.is_disconnect and not context.is_pre_ping:
            raise sa.exc.OperationalError(None, None, error, connection_invalidated=True)

    with naming_refusals(engine):
        _migrate(engine)
    return engine


def _read_url(text: str) -> sa.URL:
    try:
        url: sa.URL | None = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # After a bare @ in the password, the rest of it would be taken for the host, and be quoted.
    if url is None or not url.database or "@" in f"{url.host}{url.database}":
        raise KilnError(
            ErrorCode.INVALID_SETTING,
            "ONNXKILN_DATABASE_URL is wrong: it should be postgresql://USER:PASSWORD@HOST/DATABASE"
            ", with the password percent-encoded (%40 for @).",
        )
    query = {**_LIBPQ, **url.query}
    if password := query.pop("password", None):  # Libraries hide it only in its usual place.
        url = url.set(password=str(password))
    return url.set(drivername="postgresql+psycopg", query=query)


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    scripts = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with writing(engine) as connection:
        if not _is_sqlite(engine):  # Another process's migration takes as long as it takes.
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
        take_turns(connection, "migration")
        found = MigrationContext.configure(connection).get_current_revision()
        if found is not None and found not in known:
            raise KilnError(
                ErrorCode.DATABASE_UNUSABLE,
                f"The database {describe(engine)} was written by a newer onnxkiln (schema version "
                f"{found}). Upgrade onnxkiln, or {_elsewhere(engine)}.",
            )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
