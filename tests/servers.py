"""A real PostgreSQL and a real S3 server (SeaweedFS), on loopback and in a temporary folder.

`python -m tests.servers COMMAND...` runs the command with both up, so that all its test
processes share them.
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

VARIABLE = "TEST_SERVERS"
USER, BUCKET = "kiln", "kiln"
_START_SECONDS = 180


@dataclass(frozen=True)
class Servers:
    database_port: int
    storage_port: int
    password: str

    def connect(self, database="postgres"):
        return psycopg.connect(
            host="127.0.0.1",
            port=self.database_port,
            user=USER,
            password=self.password,
            dbname=database,
            autocommit=True,
        )

    def bucket(self, prefix=None):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=f"http://127.0.0.1:{self.storage_port}",
            access_key_id=USER,
            secret_access_key=self.password,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )


@contextmanager
def servers():
    """Those that the environment names, or new ones."""
    if VARIABLE in os.environ:
        yield Servers(**json.loads(os.environ[VARIABLE]))
        return
    database_port, *ports = free_ports(9)
    # The password has characters that a URL must encode.
    up = Servers(database_port, ports[0], f"p@ss/{secrets.token_hex(12)}")
    with ExitStack() as stack:
        database, storage = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"test-{name}-")))
            for name in ("postgresql", "seaweedfs")
        )
        stack.enter_context(_postgresql(up, database))
        stack.enter_context(_seaweedfs(up, storage, ports))
        yield up


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def program(name):
    debian = map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian]))
    assert found, f"{name} is missing: these tests need PostgreSQL and SeaweedFS (see .ci/run)"
    return Path(found).resolve()


def _postgresql(up, folder):
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    if user:
        shutil.chown(folder, user)
    (folder / "password").write_text(up.password)
    (folder / "password").chmod(0o644)
    initdb = program("initdb")
    options = ["-D", "data", "-U", USER, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
    create = [initdb, *options, "--no-locale", "--no-sync"]
    subprocess.run(create, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)
    settings = {
        "listen_addresses": "127.0.0.1",
        "port": up.database_port,
        "unix_socket_directories": "",
        "fsync": "off",
        "max_connections": 200,
        "timezone": "Asia/Kolkata",  # Nothing may rely on the server's zone being UTC.
    }
    command = [initdb.with_name("postgres"), "-D", "data"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    return _running(command, folder, lambda: up.connect().close(), signal.SIGQUIT, user)


def _seaweedfs(up, folder, ports):
    keys = {"accessKey": USER, "secretKey": up.password}
    actions = ["Admin", "Read", "Write", "List"]
    identity = {"name": USER, "credentials": [keys], "actions": actions}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.{kind}" for part in parts for kind in ("port", "port.grpc")]
    command = [
        *(program("weed"), "server", "-s3", "-s3.config=s3.json", f"-dir={folder}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=64", "-master.raftHashicorp"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    # The first put makes the bucket.
    return _running(command, folder, lambda: up.bucket().put("up", b"x" * 9999), signal.SIGKILL)


@contextmanager
def _running(command, folder, ask, stop, user=None):
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, user=user) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                try:
                    ask()
                    break
                except (psycopg.OperationalError, BaseError, FileNotFoundError):
                    time.sleep(0.25)
            yield
        finally:
            server.send_signal(stop)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with servers() as started:
        shared = os.environ | {VARIABLE: json.dumps(asdict(started))}
        sys.exit(subprocess.call(sys.argv[1:], env=shared))
