"""Retries and their order, on a clock that the test moves. Nothing is sent."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.db.tables import now
from onnxkiln_workers.jobs.notify import outbox
from onnxkiln_workers.jobs.notify.outbox import (
    BACK_OFF_SECONDS,
    CommitStatus,
    Outcome,
    claim_due,
    next_attempt,
    settle,
)
from onnxkiln_workers.jobs.submit.job_store import Submission

REFUSED = Outcome(500, "The receiver answered 500.")


@pytest.fixture
def skip(monkeypatch):
    time = [now()]
    monkeypatch.setattr(outbox, "clock", lambda _: time[-1])
    return lambda seconds: time.append(time[-1] + timedelta(seconds=seconds))


@pytest.fixture
def job(home, skip):
    status = CommitStatus("a/b", "c" * 40, "onnxkiln", None)
    return home.jobs.submit_all([Submission(OptimizeRequest(model_id="a/b"), None, status)]).jobs[0]


def test_attempts_back_off_and_then_end(home, job, skip):
    for pause in BACK_OFF_SECONDS:
        settle(home.engine, *claim_due(home.engine, 9), REFUSED)
        skip(pause - 1)
        assert claim_due(home.engine, 9) == []
        skip(1)
    settle(home.engine, *claim_due(home.engine, 9), REFUSED)
    [delivery] = home.jobs.get(job.id).deliveries
    assert (delivery.status, delivery.attempts, delivery.error) == ("failed", 11, REFUSED.error)
    skip(10**6)
    assert claim_due(home.engine, 9) == []


def test_a_receiver_may_ask_for_a_longer_pause_within_reason():
    time = now()
    for asked, granted in [(1, 2), (120, 120), (10**9, 36_000)]:
        outcome = Outcome(429, "Busy.", retry_after_seconds=asked)
        assert next_attempt(1, outcome, time) == time + timedelta(seconds=granted)


def test_a_message_whose_sender_died_is_claimed_again(home, job, skip):
    [message] = claim_due(home.engine, 9)
    assert claim_due(home.engine, 9) == []
    skip(outbox.CLAIM_SECONDS + 1)
    assert claim_due(home.engine, 9) == [message]


def test_senders_that_claim_together_get_each_message_once(home):
    status = CommitStatus("a/b", "c" * 40, "onnxkiln", None)
    home.jobs.submit_all([Submission(OptimizeRequest(model_id="a/b"), None, status)] * 12)
    with ThreadPoolExecutor(6) as senders:
        claims = senders.map(claim_due, [home.engine] * 6, [2] * 6)
        ids = [message.id for claim in claims for message in claim]
    assert len(ids) == len(set(ids)) == 12


def test_a_pending_status_never_follows_the_final_one(home, job, skip):
    [pending] = claim_due(home.engine, 9)
    home.jobs.cancel(job.id)
    assert claim_due(home.engine, 9) == []
    settle(home.engine, pending, REFUSED)
    [final] = claim_due(home.engine, 9)
    assert json.loads(final.body)["state"] == "error"
    settle(home.engine, final, Outcome(201))
    skip(10**6)
    assert claim_due(home.engine, 9) == []
    assert [d.status for d in home.jobs.get(job.id).deliveries] == ["failed", "delivered"]


@pytest.mark.parametrize(("context", "left"), [("onnxkiln", "failed"), ("other", "pending")])
def test_an_earlier_jobs_status_is_not_retried_over_a_later_ones(home, job, skip, context, left):
    settle(home.engine, *claim_due(home.engine, 9), REFUSED)
    status = CommitStatus("a/b", "c" * 40, context, None)
    home.jobs.submit_all([Submission(OptimizeRequest(model_id="a/b"), None, status)])
    skip(10**6)
    assert (job.id in [m.job_id for m in claim_due(home.engine, 9)]) == (left == "pending")
    assert [delivery.status for delivery in home.jobs.get(job.id).deliveries] == [left]
