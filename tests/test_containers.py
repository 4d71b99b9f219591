"""The Compose file and the health check, as far as they can be tested without a Docker engine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path

import httpx
import pytest

from onnxkiln_workers.contract.settings import Settings, variable
from tests.servers import free_ports, program
from tests.service.processes import SCRIPTED, Service, environment, eventually, running

ROOT = Path(__file__).parents[1]
# With characters that would break a URL.
SECRETS = {
    name: f"a@b/c:{secrets.token_hex(12)}"
    for name in ("POSTGRES_PASSWORD", "STORAGE_SECRET", "ONNXKILN_API_KEYS")
}


def compose_config(folder, variables, *flags):
    assert shutil.which("docker-compose"), "These tests need docker-compose on PATH (see .ci/run)"
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text("".join(f"{name}={text}\n" for name, text in variables.items()))
    command = ["docker-compose", *flags, "config", "--format=json"]
    bare = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.run(command, cwd=folder, env=bare, capture_output=True, text=True)


def services(folder, variables=SECRETS, *flags):
    result = compose_config(folder, variables, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def is_healthy(home, port):
    check = [sys.executable, "-I", ROOT / "docker" / "healthcheck.py", str(port)]
    result = subprocess.run(check, env=environment(ONNXKILN_HOME=home), capture_output=True)
    assert b"Traceback" not in result.stderr and bool(result.stderr) == bool(result.returncode)
    return result.returncode == 0


def test_a_container_without_an_api_is_healthy_only_while_its_worker_beats(tmp_path):
    [port] = free_ports(1)
    assert not is_healthy(tmp_path, port)
    folder = tmp_path / "workers" / "one"
    folder.mkdir(parents=True)
    assert is_healthy(tmp_path, port)
    os.utime(folder, (time.time() - 60,) * 2)
    assert not is_healthy(tmp_path, port)


@pytest.mark.wide
@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(tmp_path, name):
    result = compose_config(tmp_path, SECRETS | {name: ""})
    assert result.returncode and f"{name} is missing a value: write it into .env" in result.stderr


@pytest.mark.wide
def test_the_profile_adds_a_gpu_worker_and_only_the_api_is_published(tmp_path):
    usual, every = services(tmp_path), services(tmp_path, SECRETS, "--profile=gpu")
    assert set(every) - set(usual) == {"gpu-worker"}
    published = {name: port["host_ip"] for name in every for port in every[name].get("ports", ())}
    assert published == {"api": "127.0.0.1"}

    image = (ROOT / "Dockerfile").read_text()
    [owned] = re.findall(r"install -d -o onnxkiln -g onnxkiln (.*)", image)
    cache, lock = (re.search(rf"{name}=(/\w+)", image)[1] for name in ("HF_HOME", "_LOCK"))
    for name, target in (("worker", "cpu"), ("gpu-worker", "cuda")):
        assert every[name]["build"]["target"] == target and f" AS {target}\n" in image
        mounted = {volume["target"] for volume in every[name]["volumes"]}
        assert mounted == {cache, lock} <= set(owned.split())


@pytest.mark.wide
def test_settings_in_the_env_file_reach_every_process_but_secrets_only_the_api(tmp_path):
    fields = Settings.model_fields.items()
    hidden = {variable(name) for name, field in fields if "SecretStr" in str(field.annotation)}
    hidden.remove("ONNXKILN_DATABASE_URL")
    shared = {"HF_TOKEN": "shared", "ONNXKILN_JOB_TIMEOUT_SECONDS": "60"}
    found = services(tmp_path, SECRETS | shared | dict.fromkeys(hidden, "hidden"))
    api, worker = (found[name]["environment"] for name in ("api", "worker"))
    assert all(api[name] == "hidden" and not worker[name] for name in hidden)
    assert all(api[name] == worker[name] == text for name, text in shared.items())


@contextmanager
def database(servers, settings):
    """What the PostgreSQL image makes of its variables. Gives the server's port."""
    name, password = settings["POSTGRES_USER"], settings["POSTGRES_PASSWORD"]
    with servers.connect() as connection:
        connection.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{password}'")
        try:
            connection.execute(f"CREATE DATABASE {name} OWNER {name}")
            yield servers.database_port
        finally:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            connection.execute(f"DROP ROLE {name}")


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


@pytest.mark.wide
def test_the_services_run_a_job_with_their_own_commands_and_variables(real_servers, tmp_path):
    """Only the folders and the addresses differ: all is on loopback, and on free ports."""
    found = services(tmp_path)
    closed, api_port, *ports = free_ports(10)
    parts = ("s3", "master", "volume", "filer")
    flags = (f"-{part}.{kind}" for part in parts for kind in ("port", "port.grpc"))
    moved = {
        "0.0.0.0": "127.0.0.1",
        "=/data": f"={tmp_path}",
        "storage:8333": f"127.0.0.1:{ports[0]}",
        "127.0.0.1:8333": f"127.0.0.1:{ports[0]}",
    }

    def here(text):
        return re.sub("|".join(map(re.escape, moved)), lambda old: moved[old[0]], text)

    def start(name, *more, **options):
        service, log = found[name], tmp_path / f"{name}.log"
        variables = {key: here(text) for key, text in service["environment"].items()}
        variables |= {"ONNXKILN_HOME": tmp_path / name, **SCRIPTED}
        return running(*map(here, service["command"]), *more, log=log, **options, **variables)

    with ExitStack() as stack:
        database_port = stack.enter_context(
            database(real_servers, found["postgres"]["environment"])
        )
        moved["postgres:5432"] = f"127.0.0.1:{database_port}"
        more = (f"{flag}={port}" for flag, port in zip(flags, ports, strict=True))
        storage = stack.enter_context(start("storage", *more, command=[program("weed")]))
        eventually(lambda: answers(here(found["storage"]["healthcheck"]["test"][-1])))
        api = stack.enter_context(start("api", f"--port={api_port}"))
        worker = stack.enter_context(start("worker"))

        def both_are_healthy():
            assert api.poll() is None and worker.poll() is None
            return answers(f"{url}/readyz") and is_healthy(tmp_path / "worker", closed)

        url, key = f"http://127.0.0.1:{api_port}", SECRETS["ONNXKILN_API_KEYS"]
        eventually(both_are_healthy)
        assert is_healthy(tmp_path / "api", api_port)
        client = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"})
        client.timeout = 120
        service = Service(api, stack.enter_context(client), tmp_path / "api", tmp_path / "api.log")
        job = service.ended(service.submit("test/works"))
        assert zipfile.ZipFile(BytesIO(client.get(job["links"]["artifact"]).content)).namelist()
        assert client.get("/jobs", headers={"Authorization": ""}).status_code == 401
        assert httpx.get(here("http://storage:8333/onnxkiln"), trust_env=False).status_code == 403

        assert "s3://onnxkiln" in service.log.read_text(), "a public name is hidden as a secret"

        storage.kill()
        eventually(lambda: not is_healthy(tmp_path / "api", api_port))
