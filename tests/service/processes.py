"""Start the real command as a user would, and watch it from outside."""

import hashlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

ONNXKILN = (sys.executable, "-P", "-m", "onnxkiln.cli")
SCRIPTED = {"PYTHONPATH": str(Path(__file__).with_name("scripted"))}
# A URL or a shell would trip over it.
HOME_NAME = "data home?"
# Only a failing test waits this long.
PATIENCE_SECONDS = 240


def environment(**variables):
    ours = {name for name in os.environ if name.startswith("ONNXKILN_")}
    unwanted = ours - {"ONNXKILN_BENCHMARK_LOCK"}
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    return inherited | {name: str(value) for name, value in variables.items()}


def onnxkiln(*arguments, cwd=None, command=ONNXKILN, **variables):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment(**variables),
        timeout=2 * PATIENCE_SECONDS,
    )


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


@dataclass(frozen=True)
class Held:
    """The processes of a run of the model `test/holds`."""

    parent: psutil.Process
    child: psutil.Process
    grandchild: psutil.Process

    @classmethod
    def named_in(cls, message):
        return cls(*(psutil.Process(int(pid)) for pid in message.split()[1:]))

    def release(self):
        self.child.send_signal(signal.SIGUSR1)

    def wait_until_gone(self):
        eventually(lambda: gone(self.child) and gone(self.grandchild))


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def running(*arguments, log, command=ONNXKILN, **variables):
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=environment(**variables),
            # A shell ignores Ctrl-C for what it runs in the background, and that is inherited.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
            print(log.read_text())


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen
    http: httpx.Client
    home: Path
    log: Path

    def submit(self, model_id, **fields):
        response = self.http.post("/optimize", json={"model_id": model_id, **fields})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.http.get(f"/jobs/{job_id}").json()

    def ended(self, job_id):
        eventually(lambda: self.job(job_id)["finished_at"])
        return self.job(job_id)

    def events(self, job_id, headers=None):
        with self.http.stream("GET", f"/jobs/{job_id}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            deadline = time.monotonic() + PATIENCE_SECONDS
            fields = {}
            for line in response.iter_lines():
                assert time.monotonic() < deadline, "the stream never ended"
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line and "data" in fields:
                    event = json.loads(fields.pop("data"))
                    assert (fields["id"], fields["event"]) == (str(event["id"]), event["type"])
                    yield event

    def held(self, job_id, nth=1):
        """Wait until the job holds for the nth time."""
        messages = (event.get("message", "") for event in self.events(job_id))
        holds = (message for message in messages if message.startswith("holding"))
        return Held.named_in([next(holds) for _ in range(nth)][-1])

    def stored(self, folder):
        return list((self.home / folder).iterdir())


@contextmanager
def serving(folder, *arguments, key=None, **variables):
    home, log = folder / HOME_NAME, folder / f"serve-{time.monotonic_ns()}.log"
    with running("serve", "--port=0", *arguments, log=log, ONNXKILN_HOME=home, **variables) as up:

        def address():
            assert up.poll() is None, log.read_text()
            return re.search(r"Listening on (\S+)", log.read_text())

        with httpx.Client(
            base_url=eventually(address)[1],
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=PATIENCE_SECONDS,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        ) as http:
            yield Service(up, http, home, log)


@contextmanager
def working(backend, machine="worker", wait=True, **variables):
    """A worker with the scripted pipeline."""
    log = backend.home.with_name(f"{machine}-{time.monotonic_ns()}.log")
    with running("worker", log=log, **backend.machine(machine) | SCRIPTED | variables) as up:
        worker = Worker(up, backend.machine(machine)["ONNXKILN_HOME"], log)
        if wait:
            eventually(lambda: worker.id)
        yield worker


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen
    home: Path
    log: Path

    @property
    def id(self):
        """None until it is ready."""
        found = re.search(r"Worker (\w+) is ready", self.log.read_text())
        assert found or self.process.poll() is None, self.log.read_text()
        return found and found[1]

    def says(self, words):
        eventually(lambda: words in self.log.read_text())

    def scratch(self):
        return list((self.home / "scratch").iterdir())


def assert_published_once(service, job_id):
    """It succeeded, said so once, and its artifact holds exactly what its report lists."""
    job = service.ended(job_id)
    assert (job["status"], job["error"]) == ("succeeded", None)
    statuses = [event["job"]["status"] for event in service.events(job_id) if "job" in event]
    assert statuses.count("succeeded") == 1
    report = service.http.get(job["links"]["report"]).json()
    with zipfile.ZipFile(io.BytesIO(service.http.get(job["links"]["artifact"]).content)) as packed:
        found = {name: hashlib.sha256(packed.read(name)).hexdigest() for name in packed.namelist()}
        assert json.loads(packed.read("report.json"))["created_at"] == report["created_at"]
    del found["report.json"]
    assert found == {file["path"]: file["sha256"] for file in report["files"]} != {}
    return job


def assert_problem(response, status, code):
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    return problem


def assert_refused(result, status, code):
    assert "Traceback" not in result.stderr
    assert f"error [{code}]: " in result.stderr
    assert result.returncode == status
