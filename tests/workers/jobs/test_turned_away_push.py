"""A push that cannot start, on each database. `tests/service/hooks` has it over HTTP."""

import pytest
import sqlalchemy as sa

from onnxkiln_workers.contract.job import Trigger
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.submit.submission import Submission
from tests.workers.jobs.runs import COMMIT, hire


def deliver(home, **fields):
    request = OptimizeRequest(model_id="a/b", revision=COMMIT, **fields)
    push = Submission(request, Trigger(sender="github", commit=COMMIT))
    [job] = home.jobs.submit_all([push], "one delivery").jobs
    return job


def test_it_takes_no_second_connection_for_which_a_burst_would_leave_it_waiting(home):
    held = []
    sa.event.listen(home.engine, "checkout", lambda *_: held.append(home.engine.pool.checkedout()))
    assert deliver(home, provider="cuda").error.code == "provider_unavailable"
    assert max(held) == 1


@pytest.mark.parametrize(
    ("fields", "again"), [({"provider": "cuda"}, "queued"), ({"samples": "0" * 64}, "failed")]
)
def test_a_redelivery_starts_it_once_the_cause_is_gone(home, fields, again):
    first = deliver(home, **fields)
    assert (first.status, deliver(home, **fields).id) == ("failed", first.id)
    hire(home, gpu="any")
    assert deliver(home, **fields).status == again
