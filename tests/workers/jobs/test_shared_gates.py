"""Equal requests share a run, and gates are no part of that equality."""

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, ErrorInfo
from onnxkiln_workers.contract.validation import InvalidInput
from tests.service.scripted.scripted_figures import report
from tests.workers.jobs.runs import OTHER_COMMIT, begin, built, finish, hire, status, submit

# The staged result runs at 1.96x to 2.04x.
DECIDED, UNDECIDED = {"min_speedup": 1.5}, {"min_speedup": 2.0}
STRICT = UNDECIDED | {"fail_undecided": True}


@pytest.fixture(autouse=True)
def worker(home):
    hire(home, gpu="unused")


@pytest.mark.parametrize(
    ("earlier", "later", "is_reused"),
    [
        (None, DECIDED, True),
        (None, DECIDED | {"fail_undecided": True}, True),
        (None, UNDECIDED, False),
        (UNDECIDED, UNDECIDED, True),
        (STRICT, STRICT, False),
    ],
)
def test_a_result_is_reused_unless_measuring_anew_may_decide(home, earlier, later, is_reused):
    built(home, gates=earlier)
    job = submit(home, gates=later)
    assert (job.reused_from is not None) == is_reused
    if not is_reused:
        finish(home, begin(home, job))
        job = home.jobs.get(job.id)
        assert job.gates[0].undecided
        assert job.verdict == ("failed" if later == STRICT else "passed")


def test_a_run_is_told_every_jobs_gates_and_the_baseline(home):
    earlier = report(commit=OTHER_COMMIT)
    earlier.machine.cores = 2  # As the worker has.
    begin(home, submit(home, revision=OTHER_COMMIT)).succeed(earlier, "key")
    first, second = submit(home, gates=STRICT), submit(home, gates={"max_regression": 0.5})
    attempt = begin(home, first)
    assert [goal.gates for goal in attempt.goals] == [first.request.gates, second.request.gates]
    assert [len(goal.baseline) for goal in attempt.goals] == [0, 1]
    finish(home, attempt)
    assert [home.jobs.get(job.id).verdict for job in (first, second)] == ["failed", "passed"]


def test_a_job_that_joined_too_late_to_be_measured_for_runs_again(home):
    first = submit(home)
    attempt = begin(home, first)
    served, unserved = submit(home, gates=DECIDED), submit(home, gates=UNDECIDED)
    finish(home, attempt)
    assert status(home, first, served, unserved) == ["succeeded", "succeeded", "queued"]
    finish(home, begin(home, first))
    assert status(home, unserved) == ["succeeded"]


def test_one_jobs_wrong_workload_does_not_fail_another(home):
    wrong = submit(home, gates=DECIDED | {"workload": "decode"})
    attempt = begin(home, wrong)
    right = submit(home)
    attempt.fail(ErrorInfo(code=ErrorCode.INVALID_WORKLOAD, message="There is no workload."))
    assert status(home, wrong, right) == ["failed", "queued"]


def test_a_wrong_workload_is_refused_as_soon_as_the_names_are_known(home):
    with pytest.raises(InvalidInput, match="Did you mean 'padded-batch'"):
        submit(home, gates=DECIDED | {"workload": "padded_batch"})
    built(home)
    with pytest.raises(InvalidInput, match=r"The workloads are: single\.") as raised:
        submit(home, gates=DECIDED | {"workload": "decode"})
    assert raised.value.mistakes[0].field == "gates.workload"
