"""Measure a real service on loopback against its targets. The status is 1 if one is missed.

It runs in a temporary folder, and with `--postgresql` on a PostgreSQL and an S3 server that it
starts itself. It never touches a service's own data.
"""

import argparse
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from benchmarks.load.crowd import Crowd
from benchmarks.load.download import download_with_a_break, write_large_file
from benchmarks.load.history import fill
from onnxkiln_workers.jobs.deployment import Deployment, open_deployment
from tests.backends import Backend, on_servers
from tests.mock_hub import Repo, serve_hub
from tests.servers import servers
from tests.service.processes import HOME_NAME, Service, eventually, serving
from tests.zoo import save_model

MODEL = "example/tiny-bert"
KEY = secrets.token_hex(16)
REPEATS = 30
# Two timings of one listing, a minute apart, differ by less than this.
NOISE = 1.25
CONTROL = "/healthz"
LISTINGS = {
    "newest": "",
    "an old page": "cursor=200",
    "two statuses": "status=succeeded&status=failed",
    "a rare status": "status=running",
    "a rare verdict": "verdict=failed",
    "one model": "model_id=stored/model-7&limit=5",
}


@dataclass(frozen=True)
class Scale:
    stored: int = 10_000
    listed: int = 100_000
    clients: int = 50
    streams: int = 200
    artifact_bytes: int = 2 << 30


SMALL = Scale(1000, 3000, 5, 20, 64 << 20)
# What was measured, the figure, the target, and whether it was met.
Figure = tuple[str, str, str, bool]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load", description=__doc__)
    parser.add_argument("--postgresql", action="store_true", help="PostgreSQL and S3")
    parser.add_argument("--small", action="store_true", help="a trial, whose figures say little")
    options, missed, output = parser.parse_args(), False, sys.stdout
    with ExitStack() as stack:
        service, deployment = _start(stack, options.postgresql)
        where = "PostgreSQL and S3" if options.postgresql else "SQLite and a disk"
        print(f"{where}; service and clients share {psutil.cpu_count()} cores.", file=output)
        for what, figure, target, met in _measure(
            service, deployment, SMALL if options.small else Scale()
        ):
            print(
                f"{'met' if met else 'MISSED':<7}{what}: {figure} ({target})",
                file=output,
                flush=True,
            )
            missed |= not met
    sys.exit(missed)


def _start(stack: ExitStack, postgresql: bool) -> tuple[Service, Deployment]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxkiln-load-")))
    stack.enter_context(redirect_stdout(None))  # `serving` would print a line for each request.
    backend = Backend(folder / HOME_NAME)
    if postgresql:
        up, patch = (
            stack.enter_context(servers()),
            stack.enter_context(pytest.MonkeyPatch.context()),
        )
        backend = stack.enter_context(on_servers(up, backend.home, patch))
    hub = stack.enter_context(serve_hub())
    hub.repos[MODEL] = Repo(save_model("bert", folder / "model"))
    variables = backend.variables | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": folder / "cache",
        "ONNXKILN_API_KEYS": KEY,
        "ONNXKILN_BENCHMARK_LOCK": folder / "lock",
    }
    service = stack.enter_context(serving(folder, key=KEY, **variables))
    return service, stack.enter_context(open_deployment(backend.settings()))


def _measure(service: Service, deployment: Deployment, scale: Scale) -> Iterator[Figure]:
    built = service.ended(service.submit(MODEL))
    if built["status"] != "succeeded":
        sys.exit(f"The first job failed: {built['error']}")
    yield _reuse(service, built["id"])
    stored = fill(deployment.engine, built["id"], scale.stored)
    before = _listings(service)  # Now, while the newest page is of the same kind as it will be.
    yield from _crowd(service, stored, scale)
    fill(deployment.engine, built["id"], scale.listed)
    after = _listings(service)
    # The machine's speed drifts between the two timings. A route without data shows by how much.
    drift = after[CONTROL] / before[CONTROL]
    for name in LISTINGS:
        yield (
            f"listing, {name}, at {scale.stored:,} and {scale.listed:,} jobs",
            f"{before[name] * 1000:.1f} and {after[name] * 1000:.1f} ms",
            f"at most {NOISE} times the change in {CONTROL}, which was {drift:.2f}x",
            after[name] <= NOISE * drift * before[name],
        )
    yield from _download(service, deployment, built["id"], scale.artifact_bytes)


def _reuse(service: Service, built: str) -> Figure:
    seconds, reused = [], True
    for _ in range(REPEATS):
        start = time.perf_counter()
        job = service.http.post("/optimize", json={"model_id": MODEL}).json()
        seconds.append(time.perf_counter() - start)
        reused &= (job["status"], job["reused_from"]) == ("succeeded", built)
    return (
        "reuse, with the branch resolved by a Hub on loopback",
        f"median {statistics.median(seconds) * 1000:.0f} ms, worst {max(seconds) * 1000:.0f} ms",
        "each reused, in under 1 s",
        reused and max(seconds) < 1,
    )


def _crowd(service: Service, stored: list[str], scale: Scale) -> Iterator[Figure]:
    """For as long as a real job runs. Half the streams follow it, the others a queued job each."""
    crowd, half = Crowd(service.http.base_url.port, KEY), scale.streams // 2
    running = service.submit(MODEL, force=True)
    queued = [service.submit(MODEL, force=True) for _ in range(scale.streams - half)]
    with ThreadPoolExecutor(scale.clients + scale.streams) as pool:
        try:
            crowd.follow(pool, [running] * half + queued)
            eventually(lambda: service.job(running)["started_at"])
            start = time.perf_counter()
            crowd.read_jobs(pool, scale.clients, [*stored, running, *queued])
            status = service.ended(running)["status"]
            seconds = time.perf_counter() - start
        finally:
            crowd.stop.set()
            for job_id in (*reversed(queued), running):
                service.http.post(f"/jobs/{job_id}/cancel")
    cuts = statistics.quantiles(crowd.seconds, n=100)
    yield (
        f"{scale.clients} clients without pause, {scale.streams} streams, {scale.stored:,} jobs",
        f"{len(crowd.errors)} errors in {len(crowd.seconds):,} requests and {seconds:.0f} s; "
        + ", ".join([f"the running job {status}", *crowd.errors[:3]]),
        "no error",
        not crowd.errors and status == "succeeded",
    )
    figure = f"median {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms"
    yield "GET /jobs/{id} meanwhile", figure, "p99 under 250 ms", cuts[98] < 0.25


def _listings(service: Service) -> dict[str, float]:
    paths = {name: f"/jobs?{query}" for name, query in LISTINGS.items()} | {CONTROL: CONTROL}
    seconds: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(REPEATS):
        for name, path in paths.items():
            response = service.http.get(path).raise_for_status()
            seconds[name].append(response.elapsed.total_seconds())
    return {name: statistics.median(taken) for name, taken in seconds.items()}


def _download(service: Service, deployment: Deployment, job_id: str, size: int) -> Iterator[Figure]:
    file = deployment.scratch / "large"
    checksum = write_large_file(file, size)
    deployment.artifacts.put(deployment.jobs.artifact(job_id).key, file)
    api = psutil.Process(service.process.pid)
    got = download_with_a_break(service.http, f"/jobs/{job_id}/artifact", api)
    yield (
        f"serving {size / 1e9:.2f} GB",
        f"{got.added_bytes / 1e6:.0f} MB more memory, {got.seconds:.0f} s",
        "under 100 MB",
        got.added_bytes < 100e6,
    )
    same = got.checksum == checksum
    yield "its download, cut and resumed", "intact" if same else "DAMAGED", "intact", same


if __name__ == "__main__":
    main()
