import subprocess
import sys
import threading

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.pipeline.runtime.host_lock import heavy_work, quiet_host

PATIENCE = 60  # only a failing test waits this long


@pytest.fixture(autouse=True)
def own_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_BENCHMARK_LOCK", str(tmp_path / "new folder" / "lock"))


class Job(threading.Thread):
    """Holds a lock until told to end. A thread has its own descriptor, as a process has."""

    def __init__(self, lock):
        super().__init__(daemon=True)
        self.lock = lock
        self.waits, self.holds, self.may_end = (threading.Event() for _ in range(3))
        self.start()

    def run(self):
        with self.lock(lambda _: self.waits.set()):
            self.holds.set()
            self.may_end.wait(PATIENCE)

    def is_blocked(self):
        return self.waits.wait(PATIENCE) and not self.holds.wait(0.2)


def test_heavy_stages_run_together():
    first = Job(heavy_work)
    assert first.holds.wait(PATIENCE)
    second = Job(heavy_work)
    assert second.holds.wait(PATIENCE)
    assert first.is_alive()


@pytest.mark.parametrize(
    ("held", "wanted"), [(heavy_work, quiet_host), (quiet_host, heavy_work), (quiet_host,) * 2]
)
def test_a_benchmark_runs_alone_and_whoever_waits_says_so(held, wanted):
    with held(print):
        job = Job(wanted)
        assert job.is_blocked()
    assert job.holds.wait(PATIENCE)


def test_new_heavy_work_cannot_starve_a_waiting_benchmark():
    with heavy_work(print):
        benchmark = Job(quiet_host)
        assert benchmark.is_blocked()
        latecomer = Job(heavy_work)
        assert latecomer.is_blocked()
        with heavy_work(print):  # a holder may enter again
            pass
    assert benchmark.holds.wait(PATIENCE)
    assert not latecomer.holds.is_set()
    benchmark.may_end.set()
    assert latecomer.holds.wait(PATIENCE)


def test_two_jobs_that_benchmark_from_inside_heavy_work_do_not_deadlock():
    both_inside, done = threading.Barrier(2), threading.Semaphore(0)

    def job():
        with heavy_work(print):
            both_inside.wait(PATIENCE)
            with quiet_host(print), heavy_work(print):
                pass
        done.release()

    for _ in range(2):
        threading.Thread(target=job, daemon=True).start()
    assert done.acquire(timeout=PATIENCE)
    assert done.acquire(timeout=PATIENCE)


def test_a_killed_holder_frees_the_lock():
    script = """
from onnxkiln_workers.pipeline.runtime.host_lock import quiet_host
with quiet_host(print):
    print("held", flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        job = Job(heavy_work)
        assert job.is_blocked()
        holder.kill()
    assert job.holds.wait(PATIENCE)


def test_a_path_that_cannot_be_opened_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONNXKILN_BENCHMARK_LOCK", str(tmp_path / "file" / "lock"))
    with pytest.raises(KilnError, match="ONNXKILN_BENCHMARK_LOCK"), heavy_work(print):
        pass
