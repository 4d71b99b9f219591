"""Races between workers, and faults that no test can bring about from outside."""

import os
import signal

import pytest

from onnxkiln_workers.contract.orders import OptimizeOrder
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.queue.dbos_queue import Delivery
from onnxkiln_workers.jobs.worker.child import Killed, run_in_child
from onnxkiln_workers.jobs.worker.loop import deliver_again, follow_up_deliveries
from tests.service.processes import SCRIPTED, Held
from tests.workers.jobs.runs import built, content, submit


def test_a_worker_that_missed_the_answer_to_its_commit_does_not_remove_what_it_published(home):
    job = built(home)
    before = content(home, job)
    home.artifacts.discard(home.jobs.artifact(job.id).key)
    assert content(home, job) == before


def test_a_slow_worker_does_not_follow_up_a_delivery_that_others_have_long_followed_up(home):
    job = submit(home)
    for _ in range(2):
        home.queue.withdraw(job.id)
        follow_up_deliveries(home)
    deliver_again(home, Delivery(job.id, 1))
    home.queue.withdraw(job.id)
    assert home.queue.ended_deliveries() == [Delivery(job.id, 3)]


def test_a_delivery_that_a_living_worker_holds_and_does_not_work_on_is_made_again(home, backend):
    job = submit(home)
    backend.sql(f"UPDATE {backend.deliveries} SET status = 'PENDING', executor_id = 'worker'")
    home.queue.end_stranded("worker")
    assert home.queue.busy_workers() == {"worker"}  # It may be just about to start.
    home.queue.end_stranded("worker")
    follow_up_deliveries(home)
    assert home.queue.is_latest(Delivery(job.id, 2))


@pytest.mark.parametrize(("kills", "code"), [(7, "crashed"), (8, "out_of_memory")])
def test_a_kill_is_worth_another_try_unless_the_system_ran_out_of_memory(
    tmp_path, monkeypatch, kills, code
):
    counters = tmp_path / "vmstat"
    counters.write_text("pgfault 1\noom_kill 7\n")
    monkeypatch.setattr("onnxkiln_workers.jobs.worker.child.VMSTAT", counters)
    monkeypatch.setenv("PYTHONPATH", SCRIPTED["PYTHONPATH"])

    def kill_when_held(progress):
        if getattr(progress, "message", "").startswith("holding"):
            counters.write_text(f"pgfault 2\noom_kill {kills}\n")
            os.kill(Held.named_in(progress.message).child.pid, signal.SIGKILL)

    request = OptimizeRequest(model_id="test/holds")
    order = OptimizeOrder(request=request, output=tmp_path / "artifact", scratch=tmp_path)
    result = run_in_child(order, tmp_path, kill_when_held)
    assert (result.error.code, isinstance(result, Killed)) == (code, code == "crashed")
