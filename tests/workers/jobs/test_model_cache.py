"""Real downloads from a mock Hub fill the cache; the Hub's client judges what is left."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import huggingface_hub as hf
import pytest

from onnxkiln_workers.contract.cache_ledger import Ledger
from onnxkiln_workers.contract.settings import Settings
from onnxkiln_workers.jobs.worker.model_cache import prune_model_cache
from tests.mock_hub import Repo, serve_hub
from tests.service.processes import environment

WEIGHTS = "model.safetensors"
OLD, NEW = "a" * 40, "b" * 40
# The resolve stage's way to the files. It stays, as a job would, until its input closes.
JOB = """
import contextlib, pathlib, sys
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.exporters.checkpoint import hub, hub_faults
hub_faults.PAUSES_SECONDS = ()
hub.hf.constants.DOWNLOAD_CHUNK_SIZE = 100
for name in sys.argv[1:]:
    local = name.startswith("/") and hub.local_repository(pathlib.Path(name))
    repository = local or hub.hub_repository(name, None, lambda event: None)
    with contextlib.suppress(KilnError):
        [repository.fetch(file) for file in sorted(repository.files)]
print("ready", flush=True)
sys.stdin.read()
"""


class Cache:
    def __init__(self, hub, root):
        self.hub, self.root, self.folder = hub, root, root / "cache"

    def publish(self, name, commit=OLD):
        """1,000 bytes of weights that differ by commit, and a config that does not."""
        folder = self.root / "hub" / name / commit
        folder.mkdir(parents=True)
        (folder / "config.json").write_text("{}")
        (folder / WEIGHTS).write_text(commit[0] * 1000)
        self.hub.repos[name] = Repo(folder, commit)
        return name

    @contextmanager
    def in_use(self, *names):
        variables = environment(HF_ENDPOINT=self.hub.url, HF_HUB_CACHE=self.folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", JOB, *names], env=variables, **pipes) as job:
            assert job.stdout.readline() == b"ready\n"
            yield

    def use(self, *names):
        with self.in_use(*names):
            pass

    def users_download(self, name, *files):
        for file in files:
            hf.hf_hub_download(name, file, endpoint=self.hub.url, cache_dir=self.folder)

    def of(self, name):
        return self.folder / f"models--{name.replace('/', '--')}"

    def age(self, name, days, commit=OLD):
        then = time.time() - days * 86_400
        os.utime(Ledger(self.of(name)).mark_of(commit), (then, then))

    def prune(self, **limits):
        prune_model_cache(Settings(**{f"model_cache_retention_{k}": v for k, v in limits.items()}))
        scan = hf.scan_cache_dir(self.folder)
        assert not scan.warnings
        return {
            (repo.repo_id, revision.commit_hash): sorted(file.file_name for file in revision.files)
            for repo in scan.repos
            for revision in repo.revisions
        }


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with serve_hub() as hub:
        yield Cache(hub, tmp_path)


def test_the_old_go_and_then_the_least_recently_used(cache):
    names = [cache.publish(f"acme/{name}") for name in ("old", "used", "unused", "new")]
    cache.use(*names)
    for name, days in zip(names, (40, 30, 20, 10), strict=True):
        cache.age(name, days)
    assert len(cache.prune()) == 4
    assert {name for name, _ in cache.prune(days=35, bytes=4000)} == set(names[1:])
    assert not cache.of("acme/old").exists()

    cache.use("acme/used")
    assert {name for name, _ in cache.prune(bytes=2500)} == {"acme/used", "acme/new"}


def test_a_commit_goes_alone_and_leaves_the_files_that_it_shared(cache):
    cache.use(cache.publish("acme/tiny"))
    cache.use(cache.publish("acme/tiny", NEW))
    cache.age("acme/tiny", 9)
    assert cache.prune(days=5) == {("acme/tiny", NEW): ["config.json", WEIGHTS]}
    assert len(list(cache.of("acme/tiny").glob("blobs/*"))) == 2
    assert cache.prune(bytes=1) == {}
    assert not cache.of("acme/tiny").exists()


def test_what_the_user_downloaded_stays(cache):
    both = ["config.json", WEIGHTS]
    cache.users_download(cache.publish("user/whole"), *both)
    cache.users_download(cache.publish("user/part"), "config.json")
    cache.users_download(cache.publish("user/earlier"), *both)
    cache.publish("user/earlier", NEW)
    cache.use("user/whole", "user/part", "user/earlier", cache.publish("user/later"))
    cache.users_download(cache.publish("user/later", NEW), *both)

    assert cache.prune(bytes=1) == {
        ("user/whole", OLD): both,
        ("user/part", OLD): ["config.json"],
        ("user/earlier", OLD): both,
        ("user/later", NEW): both,
    }
    assert (cache.of("user/earlier") / "refs/main").read_text() == OLD


def test_a_model_in_use_stays_also_when_named_as_a_folder(cache):
    cache.use(cache.publish("acme/folder"), cache.publish("acme/idle"))
    snapshot = cache.of("acme/folder") / "snapshots" / OLD
    with cache.in_use(cache.publish("acme/busy"), str(snapshot)):
        assert {name for name, _ in cache.prune(bytes=1)} == {"acme/busy", "acme/folder"}
    assert cache.prune(bytes=1) == {}


def test_the_remains_of_a_broken_download_go_too(cache):
    cache.hub.repos[cache.publish("acme/tiny")].faults = {WEIGHTS: ["drop"]}
    cache.use("acme/tiny")
    assert [path.stat().st_size for path in cache.folder.rglob("*.incomplete")] == [500]
    assert cache.prune(bytes=100) == {}
    assert not cache.of("acme/tiny").exists()
