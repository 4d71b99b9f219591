"""The two ways to keep the service's data: SQLite with a folder, and PostgreSQL with S3."""

import os
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sa

from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.db.database import open_database
from onnxkiln_workers.jobs.deployment import MARK_PREFIX
from tests.servers import BUCKET, USER, Servers


@dataclass(frozen=True)
class Backend:
    home: Path
    # None for SQLite.
    servers: Servers | None = None
    name: str = ""

    @property
    def variables(self):
        """For a process. The credentials are always set, or the client would look for others."""
        if self.servers is None:
            return {}
        password, port = quote(self.servers.password, safe=""), self.servers.database_port
        return {
            "ONNXKILN_DATABASE_URL": f"postgres://{USER}:{password}@127.0.0.1:{port}/{self.name}",
            "ONNXKILN_STORAGE_URL": f"s3://{BUCKET}/{self.name}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.servers.storage_port}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": self.servers.password,
        }

    @property
    def deliveries(self):
        """The queue's table."""
        return "dbos.workflow_status" if self.servers else "workflow_status"

    def settings(self, **overrides):
        """For `open_deployment`, in the test's own process."""
        urls = {
            name: self.variables.get(f"ONNXKILN_{name.upper()}")
            for name in ("database_url", "storage_url")
        }
        return Settings(**{"home": self.home, **urls, **overrides})

    def machine(self, name):
        """A worker's variables. It has a disk of its own, where the backend allows that."""
        home = self.home.with_name(name) if self.servers else self.home
        return self.variables | {"ONNXKILN_HOME": home}

    def through(self, **ports):
        return replace(self, servers=replace(self.servers, **ports))

    @contextmanager
    def engine(self):
        self.home.mkdir(exist_ok=True)
        where = self.variables.get("ONNXKILN_DATABASE_URL", self.home / "onnxkiln.sqlite")
        engine = open_database(where)
        try:
            yield engine
        finally:
            engine.dispose()

    def sql(self, statement):
        with self.engine() as engine, engine.begin() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    @contextmanager
    def jobs_locked(self):
        """Nobody can change a job, and nobody is in the middle of doing so."""
        with self.engine() as engine, engine.begin() as connection:
            lock = "SELECT 1 FROM jobs FOR UPDATE" if self.servers else "BEGIN IMMEDIATE"
            connection.exec_driver_sql(lock)
            yield

    def stored(self):
        """The keys of the artifacts and uploads."""
        if self.servers is None:
            return sorted(file.name for file in (self.home / "artifacts").iterdir())
        keys = (found["path"] for found in self.servers.bucket(self.name).list().collect())
        return sorted(key for key in keys if not key.startswith(MARK_PREFIX))


@contextmanager
def on_servers(servers, home, monkeypatch):
    backend = Backend(home, servers, f"test_{uuid.uuid4().hex[:12]}")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in backend.variables.items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    with servers.connect() as connection:
        connection.execute(f"CREATE DATABASE {backend.name}")
    try:
        yield backend
    finally:
        with servers.connect() as connection:
            connection.execute(f"DROP DATABASE {backend.name} WITH (FORCE)")
        bucket = servers.bucket(backend.name)
        for found in bucket.list().collect():
            bucket.delete(found["path"])
